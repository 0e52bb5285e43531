"""The base for envs that are written in Python and compiled by Numba."""
