"""Writes what an env does to disk, and reads it back."""
