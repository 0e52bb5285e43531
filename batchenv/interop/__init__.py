"""Other libraries' envs, brought in as an ``Env``."""

from batchenv.system.lazy import export as _export

# So that `batchenv.interop.gym3.install()` needs no import of its own.
_export(globals(), {"gym3": "gym3"}, {})
