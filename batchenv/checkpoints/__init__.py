"""Saves a stack of envs in mid-episode, and restores it exactly or refuses to."""
