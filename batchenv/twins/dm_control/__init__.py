"""The twins of the dm_control suite, as Shimmy wraps it for Gymnasium."""
