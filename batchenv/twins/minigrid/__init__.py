"""The twins of MiniGrid's tasks."""
