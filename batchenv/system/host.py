"""Picks the module for the system that we run on. ``posix`` documents what both of them provide."""

import sys

if sys.platform == "win32":
    from batchenv.system import windows as host
else:
    from batchenv.system import posix as host

__all__ = ["host"]
