"""The interface, and the protocol between its layers."""
