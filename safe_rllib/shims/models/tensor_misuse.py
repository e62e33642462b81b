"""Gives the cause when a TensorFlow model fails for treating a tensor as a numpy array.

Symptom: "'Tensor' object has no attribute 'numpy'", or "Cannot convert a symbolic Tensor to a numpy array".
Cause: in a graph or a trace, tensors have no values yet. The usual way out, to turn tracing off, makes the
error vanish and leaves the layers before that line untrained.
Upstream: https://www.tensorflow.org/guide/function#executing_python_side_effects
"""

import re
import traceback
from typing import Any

import numpy as np

from safe_rllib.core import releases
from safe_rllib.core.errors import ModelError
from safe_rllib.core.patcher import Args, Kwargs, Original
from safe_rllib.core.shim import Shim, Target
from safe_rllib.shims.models import _passes


def treats_tensor_as_array(error: Exception) -> bool:
    missing = re.search(r"Tensor'? object has no attribute '(\w+)'", str(error))
    if missing:
        return missing[1] == "numpy" or hasattr(np.ndarray, missing[1])
    return "Cannot convert a symbolic" in str(error)


def _is_torch(worker: Any) -> bool:
    return bool(releases.config_of(worker).get("framework") == "torch")


def _explain(wrapped: Original, worker: Any, args: Args, kwargs: Kwargs) -> Any:
    try:
        return wrapped(*args, **kwargs)
    except (AttributeError, NotImplementedError) as error:
        site = _passes.site_in_traceback(traceback.extract_tb(error.__traceback__))
        if site is None or not treats_tensor_as_array(error) or _is_torch(worker):
            raise
        raise ModelError(
            f"The model treats a tensor as a numpy array at {site}: {str(error).strip().splitlines()[0]}\n"
            "No gradient can pass through numpy, so whatever comes before that line could never be trained. "
            "In RLlib's forward and loss passes, Keras's predict returns tensors too.\n"
            "Next step: use TensorFlow's operations there, such as tf.tanh for np.tanh."
        ) from error


SHIM = Shim(
    name="tensor_misuse",
    summary="Gives the line and the cause when a TensorFlow model treats a tensor as a numpy array.",
    targets=tuple(
        Target(f"ray.rllib.evaluation.rollout_worker:RolloutWorker.{method}", _explain, needs="Keras 2")
        for method in ("__init__", "sample", "learn_on_batch")
    ),
)
