"""Scores a policy on a fixed list of episodes."""
