"""The rewarder protocol of Universe: rewards, episodes and control, as JSON over a WebSocket."""
