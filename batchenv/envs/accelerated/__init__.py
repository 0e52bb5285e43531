"""Twins of Gymnasium envs: faster, and bit for bit the same."""
