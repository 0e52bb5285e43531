"""The ``Env`` interface, and the protocol that wrappers, batches and backends follow."""
