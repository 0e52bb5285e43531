"""Imports an optional dependency on use, and names its install command when it is missing."""

from __future__ import annotations

import importlib
from typing import Any

from batchenv.errors import MissingExtraError

# Top-level module -> (what to install, the extra of ours that includes it).
_PACKAGES = {
    "gymnasium": ("gymnasium", "gym"),
    "ale_py": ("ale-py", "atari"),
    "cv2": ("opencv-python-headless", "atari"),
    "stable_baselines3": ("stable-baselines3", "sb3"),
    "torch": ("torch", "torch"),
    "dm_env": ("dm-env", "dm"),
    "dm_control": ("dm_control shimmy", "dm-control"),
    "shimmy": ("shimmy", "dm-control"),
    "jax": ("jax", "jax"),
    "gym3": ("--no-deps gym3", ""),
    "Crypto": ("pycryptodome", "vnc"),
    "websockets": ("websockets", "web"),
    "zxingcpp": ("zxing-cpp", "qr"),
    "fastapi": ("fastapi", "serve"),
    "uvicorn": ("uvicorn", "serve"),
    "tensorboard": ("tensorboard", "tensorboard"),
    "ray": ("ray", "ray"),
    "minigrid": ("minigrid", "minigrid"),
    "miniwob": ("miniwob", "miniwob"),
    "mujoco": ("mujoco", "mujoco"),
    "numba": ("numba", "native"),
    "llvmlite": ("numba", "native"),
    "cffi": ("cffi", "libenv"),
    "imageio_ffmpeg": ("imageio-ffmpeg", "video"),
    "PIL": ("pillow", "video"),
    "minari": ("minari", "minari"),
    "h5py": ("h5py", "minari"),
    "matplotlib": ("matplotlib", "cli"),
    "pyglet": ("pyglet", "window"),
    "zstandard": ("zstandard", "datasets"),
    "tqdm": ("tqdm", "cli"),
}


def require(module: str, purpose: str) -> Any:
    """Import ``module``, which ``purpose`` cannot do without."""
    top = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != top:
            raise
        package, extra = _PACKAGES.get(top, (top, ""))
        hint = f" (part of the extra batchenv[{extra}])" if extra else ""
        raise MissingExtraError(
            f"{purpose} needs {top}: run `pip install {package}`{hint}"
        ) from None
