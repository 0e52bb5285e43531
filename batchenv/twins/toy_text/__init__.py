"""The twins of the toy text envs."""
