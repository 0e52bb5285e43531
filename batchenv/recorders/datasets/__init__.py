"""Compressed, indexed recordings of many episodes to a file, and sampling from any recording."""
