"""Gets pictures from envs, for videos and windows alike."""
