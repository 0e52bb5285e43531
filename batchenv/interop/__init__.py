"""Adapters between ``Env`` and other libraries' interfaces."""
