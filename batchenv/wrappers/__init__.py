"""Wrappers that change or watch any env."""

from batchenv.wrappers.action_repeat import ActionRepeat
from batchenv.wrappers.actions import ClipAction, RescaleAction, TransformAction
from batchenv.wrappers.asynchronous import AsynchronousWrapper
from batchenv.wrappers.episode_id import EpisodeID
from batchenv.wrappers.flatten import FlattenObservation
from batchenv.wrappers.frame_stack import FrameStack
from batchenv.wrappers.images import (
    ChannelsFirst,
    ChannelsLast,
    CropObservation,
    GrayscaleObservation,
    ResizeObservation,
)
from batchenv.wrappers.logger import Logger
from batchenv.wrappers.map_ob import ExtractDictObWrapper, MapOb, TransformObservation, Vision
from batchenv.wrappers.normalize import NormalizeObservation, NormalizeReward
from batchenv.wrappers.recording import Recording, read_recording
from batchenv.wrappers.rewards import ClipReward, TransformReward
from batchenv.wrappers.statistics import EpisodeStatistics
from batchenv.wrappers.throttle import Throttle
from batchenv.wrappers.time_limit import TimeLimit
from batchenv.wrappers.timer import Timer
from batchenv.wrappers.unvectorize import Unvectorize

__all__ = [
    "ActionRepeat",
    "AsynchronousWrapper",
    "ChannelsFirst",
    "ChannelsLast",
    "ClipAction",
    "ClipReward",
    "CropObservation",
    "EpisodeID",
    "EpisodeStatistics",
    "ExtractDictObWrapper",
    "FlattenObservation",
    "FrameStack",
    "GrayscaleObservation",
    "Logger",
    "MapOb",
    "NormalizeObservation",
    "NormalizeReward",
    "Recording",
    "RescaleAction",
    "ResizeObservation",
    "Throttle",
    "TimeLimit",
    "Timer",
    "TransformAction",
    "TransformObservation",
    "TransformReward",
    "Unvectorize",
    "Vision",
    "read_recording",
]
