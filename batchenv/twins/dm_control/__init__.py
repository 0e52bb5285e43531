"""The twins of the dm_control suite, as Shimmy shows it to Gymnasium."""
