"""Adapts an ``Env`` to other libraries: Gymnasium, SB3, EnvPool, dm_env, gym, gym3 and torch."""
