"""Tells from a stack of frames whether code runs in one of RLlib's passes over a model, and from which line.

Reading the stack costs a healthy run nothing, and never takes one thread's pass for another's.
"""

import functools
import os
import sys
import traceback
from types import SimpleNamespace
from typing import Any, Iterable, NamedTuple, Optional, Set

_LIBRARIES = ("ray", "torch", "tensorflow", "keras", "tf_keras", "numpy", "tree", "wrapt", "safe_rllib")

# RLlib's functions that run a model or a loss.
_PASSES = {
    *("_compute_actions_helper", "_compute_action_helper", "_init_action_fetches", "compute_log_likelihoods"),
    *("extra_action_out_fn", "value", "compute_td_error", "compute_q_values"),
    *("_initialize_loss_from_dummy_batch", "_do_loss_init", "_initialize_loss"),
    *("_compute_gradients_helper", "_multi_gpu_parallel_grad_calc", "_untraced_update", "_uncompiled_update"),
    *("forward_inference", "forward_exploration", "forward_train", "compute_loss", "compute_losses"),
}
# These may run within a pass and yet are no part of it. The last two carry `tf.numpy_function` and its kin.
_OUTSIDE = {
    "get_model_v2",
    "postprocess_trajectory",
    "get_exploration_action",
    "py_func_common",
    "_internal_py_func",
}


_USER, _PASS, _OUTSIDER = "user", "pass", "outsider"  # The frames that matter.


class Site(NamedTuple):
    """A line of the user's code. Without a file, only libraries were on the stack."""

    file: str = ""
    line: int = 0

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}" if self.file else "a line that is not known"


def site_in_pass(frame: Any = None) -> Optional[Site]:
    """The user's innermost line from `frame` outwards, or `None` outside a pass. By default, from here."""
    frame, user = frame or sys._getframe(1), None
    while frame is not None:
        code = frame.f_code
        role = _role(code.co_filename, code.co_name)
        if role is _PASS:
            return Site() if user is None else Site(user.f_code.co_filename, user.f_lineno)
        if role is _OUTSIDER:
            return None
        if role is _USER and user is None:
            user = frame
        frame = frame.f_back
    return None


def site_in_traceback(outermost_first: Iterable[traceback.FrameSummary]) -> Optional[Site]:
    """`site_in_pass` for a stack that has been recorded."""
    frame = None
    for summary in outermost_first:
        code = SimpleNamespace(co_filename=summary.filename, co_name=summary.name)
        frame = SimpleNamespace(f_code=code, f_lineno=summary.lineno, f_back=frame)
    return None if frame is None else site_in_pass(frame)


def direct_caller() -> Optional[Site]:
    """The line that called a wrapped function, if it is the user's and no library's."""
    places = (Site(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe()))
    site = next(place for place in places if _library_of(place.file) != "safe_rllib")
    return None if _library_of(site.file) else site


def packages_of(kind: type) -> Set[str]:
    """The packages that a class and its bases come from."""
    return {base.__module__.partition(".")[0] for base in kind.__mro__}


def is_users(kind: type) -> bool:
    """Whether a class, or one of its bases, is the user's own."""
    return not packages_of(kind) <= {
        *_LIBRARIES,
        "builtins",
        "abc",
        "typing",
        "collections",
        "gym",
        "gymnasium",
    }


@functools.lru_cache(maxsize=4096)
def _role(file: str, function: str) -> Optional[str]:
    library = _library_of(file)
    if function in _OUTSIDE:
        return _OUTSIDER
    if library == "autograph":
        return _PASS if function[len("tf__") :] in _PASSES else None
    if library == "ray":
        return _PASS if function in _PASSES or (function == "__call__" and "modelv2" in file) else None
    return None if library else _USER


@functools.lru_cache(maxsize=4096)
def _library_of(file: str) -> Optional[str]:
    if file == "<safe_rllib>":
        return "safe_rllib"
    if "__autograph_generated_file" in file:
        return "autograph"
    for name in _LIBRARIES:
        folders = getattr(sys.modules.get(name), "__path__", ())
        if any(file.startswith(folder + os.sep) for folder in folders):
            return name
    return "python" if os.path.dirname(file) == os.path.dirname(os.__file__) else None
