"""Live panes in Visdom and TensorBoard."""
