"""Steps rows in worker processes."""
