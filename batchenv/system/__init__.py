"""What the package needs of the operating system and the interpreter."""
