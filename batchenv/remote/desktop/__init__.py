"""X11 programs as remotes, each on an Xvnc of its own."""
