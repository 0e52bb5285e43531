"""Adapts a batch to JAX, as functions that work inside ``jit``."""
