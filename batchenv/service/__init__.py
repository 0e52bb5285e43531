"""Serves envs to other programs, over HTTP or VNC."""
