"""Twins: fast copies of Gymnasium envs that give the real envs' own results, bit for bit.

Use the names in this module to write a twin for an env of your own.
"""

from typing import TYPE_CHECKING

from batchenv.system.lazy import export as _export

if TYPE_CHECKING:
    from batchenv.twins.checking import check as check
    from batchenv.twins.mujoco.task import MujocoTask as MujocoTask
    from batchenv.twins.real_envs import NoTwinError as NoTwinError
    from batchenv.twins.registered import register as register

_LAZY = {
    "MujocoTask": "mujoco.task",
    "NoTwinError": "real_envs",
    "check": "checking",
    "register": "registered",
}
_export(globals(), _LAZY, {})
