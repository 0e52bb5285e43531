"""Checks and measures any env."""
