"""From an id to a source and a placement."""
