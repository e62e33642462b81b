"""Leaves out work whose results RLlib throws away, which pays for the guards on checkpoints.

Symptom: none. The files and the weights are the same.
Cause: a save collects the algorithm's metrics anew for each component, or copies the optimizer's moments
only to write them. It compresses the bounds of the same spaces each time. A restore copies the weights into
the object store even if no remote runner fetches them.
Upstream: https://github.com/ray-project/ray/blob/master/rllib/algorithms/algorithm.py
"""

import functools
import sys
from typing import Any, List

import numpy as np

from safe_rllib.core import callers, releases
from safe_rllib.core.patcher import Args, Kwargs, Original, intercept, intercept_shared
from safe_rllib.core.shim import Shim, Target

_LARGEST_REMEMBERED = 2**16  # Bytes.


def _get_state(wrapped: Original, algorithm: Any, args: Args, kwargs: Kwargs) -> Any:
    if kwargs["components"] is None or not callers.is_ray() or not callers.is_inside("save_to_path"):
        return wrapped(*args, **kwargs)
    with intercept(algorithm.metrics, "get_state", lambda *_: {}):
        return wrapped(*args, **kwargs)


def _sync_weights(wrapped: Original, group: Any, args: Args, kwargs: Kwargs) -> Any:
    import ray

    if releases.actors_of(group) or not callers.is_inside("restore_from_path"):
        return wrapped(*args, **kwargs)
    with intercept_shared(ray, "put", lambda *_: None):
        return wrapped(*args, **kwargs)


def _convert_moments(convert: Original, _: None, args: Args, kwargs: Kwargs) -> Any:
    """One flat list is converted faster than a dict for each parameter."""
    [saved] = args
    if not (isinstance(saved, dict) and saved.keys() == {"state", "param_groups"}):
        return convert(saved, **kwargs)
    moments = [moment for own in saved["state"].values() for moment in own.values()]
    converted = iter(convert([saved["param_groups"], *moments], reduce_type=False))
    groups = next(converted)
    state = {index: {name: next(converted) for name in own} for index, own in saved["state"].items()}
    return {"state": state, "param_groups": groups}


def _get_policy_state(wrapped: Original, policy: Any, args: Args, kwargs: Kwargs) -> Any:
    # A learner thread would change the moments while they are written.
    if "learner_queue_size" in policy.config or not callers.is_inside("save_checkpoint"):
        return wrapped(*args, **kwargs)
    with intercept_shared(sys.modules[wrapped.__module__], "convert_to_numpy", _convert_moments):
        return wrapped(*args, **kwargs)


@functools.lru_cache(maxsize=64)
def _remembered(content: bytes, dtype: Any, shape: Any) -> List[str]:
    """The place for one array's text. It starts empty."""
    return []


def _encode_bounds(wrapped: Original, _: None, args: Args, kwargs: Kwargs) -> Any:
    array = kwargs["array"]
    is_plain = type(array) is np.ndarray and array.dtype.kind in "biuf" and array.flags.c_contiguous
    if not is_plain or array.nbytes > _LARGEST_REMEMBERED:
        return wrapped(array)
    text = _remembered(array.tobytes(), array.dtype, array.shape)
    if not text:
        text.append(wrapped(array))
    return text[0]


SHIM = Shim(
    name="checkpoint_work",
    summary="Leaves out work whose results a save or a restore throws away, which pays for their guards.",
    targets=(
        Target("ray.rllib.policy.torch_policy_v2:TorchPolicyV2.get_state", _get_policy_state, needs="torch"),
        Target(
            "ray.rllib.algorithms.algorithm:Algorithm.get_state", _get_state, ("components",), since=(2, 38)
        ),
        Target("ray.rllib.env.env_runner_group:EnvRunnerGroup.sync_weights", _sync_weights, since=(2, 38)),
        Target("ray.rllib.utils.serialization:_serialize_ndarray", _encode_bounds, ("array",), since=(2, 1)),
    ),
)
