"""Wrappers that change or watch any env."""

from batchenv.wrappers.asynchronous import AsynchronousWrapper
from batchenv.wrappers.map_ob import ExtractDictObWrapper, MapOb

__all__ = ["AsynchronousWrapper", "ExtractDictObWrapper", "MapOb"]
