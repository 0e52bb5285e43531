"""Envs in C libraries."""

from batchenv.envs.libenv.abi import get_header_dir
from batchenv.envs.libenv.env import CEnv

__all__ = ["CEnv", "get_header_dir"]
