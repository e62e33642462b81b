"""Makes the tensors of a batch by the short way, which pays for the guards of traced tf2.

Symptom: none. The tensors are the same.
Cause: RLlib searches each column of each batch for nested values, which costs more than converting it.
For each minibatch of a Learner, it also concatenates columns that are in one piece already.
Upstream: https://github.com/ray-project/ray/blob/master/rllib/policy/eager_tf_policy.py
"""

from typing import Any

import numpy as np

from safe_rllib.core import frameworks
from safe_rllib.core.patcher import Args, Kwargs, Original
from safe_rllib.core.shim import Shim, Target


def _convert(wrapped: Original, _: None, args: Args, kwargs: Kwargs) -> Any:
    value, tf = kwargs["x"], frameworks.tensorflow()
    if kwargs["dtype"] is None:
        if type(value) is np.ndarray:
            return tf.constant(value)
        if isinstance(value, tf.Tensor):
            return value
    return wrapped(**kwargs)


def _concatenate(wrapped: Original, _: None, args: Args, kwargs: Kwargs) -> Any:
    """A tensor cannot change, so a lone one can be shared."""
    is_whole = len(args) == 1 and type(args[0]).__name__ == "EagerTensor"
    return args[0] if is_whole else wrapped(*args, **kwargs)


SHIM = Shim(
    name="tf_inputs",
    summary="Makes the tensors of a batch by the short way, which pays for the guards of traced tf2.",
    targets=(
        Target(
            "ray.rllib.policy.eager_tf_policy:_convert_to_tf", _convert, ("x", "dtype"), needs="tensorflow"
        ),
        Target(
            "ray.rllib.policy.sample_batch:_concat_values",
            _concatenate,
            since=(2, 6),
            before=(2, 38),
            needs="tensorflow",
        ),
    ),
)
