"""Steps rows in worker processes."""

from batchenv.system.lazy import export as _export

# On use, since every worker imports this package as it starts.
_export(globals(), {"PoolEnv": "env", "SubprocEnv": "env", "ready": "readiness"}, {})
