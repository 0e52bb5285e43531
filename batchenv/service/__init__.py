"""Envs over HTTP: the manager, the server and a client."""
