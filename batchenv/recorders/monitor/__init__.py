"""The Monitor of gym 0.21, in its format."""
