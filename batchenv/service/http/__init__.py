"""The HTTP server, its client, and ``EnvironmentManager``."""
