"""The twins of classic control."""
