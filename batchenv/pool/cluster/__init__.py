"""Steps rows on the nodes of a Ray cluster."""
