"""Tells from a stack of frames whether code runs in one of RLlib's passes over a model, and from which line.

Reading the stack costs a healthy run nothing, and never takes one thread's pass for another's.
"""

import functools
import os
import sys
import traceback
from types import FrameType, TracebackType
from typing import Iterable, Iterator, NamedTuple, Optional, Tuple

Frame = Tuple[str, int, str]  # File, line and function.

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


class Site(NamedTuple):
    """A line of the user's code. Without a file, only libraries were on the stack."""

    file: str = ""
    line: int = 0

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}" if self.file else "a line that is not known"


def site_in_pass(frames: Iterable[Frame]) -> Optional[Site]:
    """The user's innermost line, or `None` outside a pass. `frames` go from the innermost outwards."""
    site = None
    for file, line, function in frames:
        library = _library_of(file)
        if function in _OUTSIDE:
            return None
        if library is None:
            site = site or Site(file, line)
        elif (library == "autograph" and function[len("tf__") :] in _PASSES) or (
            library == "ray" and (function in _PASSES or (function == "__call__" and "modelv2" in file))
        ):
            return site or Site()
    return None


def here() -> Iterator[Frame]:
    frame: Optional[FrameType] = sys._getframe(1)
    while frame is not None:
        yield frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name
        frame = frame.f_back


def of_traceback(trace: Optional[TracebackType]) -> Iterator[Frame]:
    return of_summaries(traceback.extract_tb(trace))


def of_summaries(outermost_first: Iterable[traceback.FrameSummary]) -> Iterator[Frame]:
    return reversed([(frame.filename, frame.lineno or 0, frame.name) for frame in outermost_first])


def direct_caller() -> Optional[Site]:
    """The line that called a wrapped function, if it is the user's and no library's."""
    file, line, _ = next(frame for frame in here() if _library_of(frame[0]) != "safe_rllib")
    return None if _library_of(file) else Site(file, line)


def is_users(kind: type) -> bool:
    """Whether a class, or one of its bases, is the user's own."""
    packages = {base.__module__.partition(".")[0] for base in kind.__mro__}
    return not packages <= {*_LIBRARIES, "builtins", "abc", "typing", "collections", "gym", "gymnasium"}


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
