"""Makes the tensors of a batch by the short way, which pays for the guards of traced tf2.

Symptom: none. The tensors are the same.
Cause: RLlib searches each column of each batch for nested values, which costs more than converting it.
For each column of a Learner's minibatch, it also runs an operation to cut it and one to join its only piece.
Upstream: https://github.com/ray-project/ray/blob/master/rllib/policy/eager_tf_policy.py
"""

import sys
from typing import Any, Iterator

import numpy as np

from safe_rllib.core import frameworks
from safe_rllib.core.patcher import Args, Kwargs, Original, intercept_shared
from safe_rllib.core.shim import Shim, Target


def _convert(wrapped: Original, _: None, args: Args, kwargs: Kwargs) -> Any:
    value, dtype, tf = kwargs["x"], kwargs["dtype"], frameworks.tensorflow()
    if type(value) in (bool, int) or (type(value) is np.ndarray and dtype is None):
        return tf.constant(value, dtype)
    if value is None or isinstance(value, tf.Tensor):
        return value
    return wrapped(**kwargs)


def _cut(wrapped: Original, _: None, args: Args, kwargs: Kwargs) -> Any:
    """numpy cuts a tensor in the host's memory ten times as fast."""
    tensor, rows = args
    is_range = type(rows) is slice and all(type(end) is int for end in (rows.start, rows.stop))
    is_numeric = tensor.dtype.is_floating or tensor.dtype.is_integer or tensor.dtype.is_bool
    if is_range and is_numeric and tensor.ndim and "CPU" in tensor.backing_device:
        return frameworks.tensorflow().constant(tensor._numpy()[rows], tensor.dtype)
    return wrapped(*args)


def _concatenate(wrapped: Original, _: None, args: Args, kwargs: Kwargs) -> Any:
    """A tensor cannot change, so a lone one can be shared."""
    is_whole = len(args) == 1 and type(args[0]).__name__ == "EagerTensor"
    return args[0] if is_whole else wrapped(*args, **kwargs)


def _minibatches(wrapped: Original, _: Any, args: Args, kwargs: Kwargs) -> Iterator[Any]:
    """The short ways hold only while a minibatch is made, so no loss is differentiated through them."""
    from tensorflow.python.framework.ops import EagerTensor

    minibatches, batches = wrapped(), sys.modules["ray.rllib.policy.sample_batch"]
    while True:
        with intercept_shared(EagerTensor, "__getitem__", _cut):  # noqa: SIM117
            with intercept_shared(batches, "_concat_values", _concatenate):
                minibatch = next(minibatches, None)
        if minibatch is None:
            return
        yield minibatch


SHIM = Shim(
    name="tf_inputs",
    summary="Makes the tensors of a batch by the short way, which pays for the guards of traced tf2.",
    targets=(
        Target(
            "ray.rllib.policy.eager_tf_policy:_convert_to_tf", _convert, ("x", "dtype"), needs="tensorflow"
        ),
        Target(
            "ray.rllib.utils.minibatch_utils:MiniBatchCyclicIterator.__iter__",
            _minibatches,
            since=(2, 6),
            before=(2, 38),
            needs="tensorflow",
        ),
    ),
)
