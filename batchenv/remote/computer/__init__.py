"""Desktops and pages as turn-based tasks."""
