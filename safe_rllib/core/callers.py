"""Tells a user's call from RLlib's own, where the two must be treated differently."""

import sys
import traceback
from types import FrameType
from typing import Optional

from safe_rllib.core.patcher import TRAMPOLINE_FILE

_PASS_THROUGH = {"__getitem__", "__setitem__", "__setattr__", "__contains__", "get"}


def is_ray() -> bool:
    """Whether the nearest caller outside this library, and outside a config's accessors, is part of Ray."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        module = frame.f_globals.get("__name__") or ""
        is_ray = module.startswith("ray.") and "examples" not in module
        is_ours = module.startswith(("safe_rllib.core", "safe_rllib.shims", "wrapt"))
        is_ours = is_ours or frame.f_code.co_filename == TRAMPOLINE_FILE
        if not (is_ours or (is_ray and frame.f_code.co_name in _PASS_THROUGH)):
            return is_ray
    return False


def is_inside(*function_names: str) -> bool:
    frame: Optional[FrameType] = sys._getframe(1)
    while frame is not None and frame.f_code.co_name not in function_names:
        frame = frame.f_back
    return frame is not None
