"""Envs in C libraries, through version 1 of the libenv ABI."""
