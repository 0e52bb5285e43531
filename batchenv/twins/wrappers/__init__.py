"""Gymnasium wrappers, run for a whole batch over a twin. Each wrapper becomes one stage."""
