"""Gymnasium wrappers, run for a whole batch over a twin. One stage stands for each wrapper."""
