"""Makes `get_weights()` of a torch policy return a copy.

Symptom: self-play against "earlier" weights plays against the current ones; the best weights kept in a
variable are the latest.
Cause: on a CPU, the arrays that it returns share their memory with the model.
Upstream: https://github.com/ray-project/ray/issues/35393
"""

from typing import Any

from safe_rllib.core import callers
from safe_rllib.core.patcher import Args, Kwargs, Original
from safe_rllib.core.shim import Shim, Target


def _get_weights(wrapped: Original, policy: Any, args: Args, kwargs: Kwargs) -> Any:
    weights = wrapped(*args, **kwargs)
    if callers.is_inside("sync_weights", "save_checkpoint"):  # These are done with them at once.
        return weights
    return {name: array.copy() for name, array in weights.items()}


SHIM = Shim(
    name="weight_snapshots",
    summary="Makes get_weights() of a torch policy return a copy, which does not go on training.",
    corrects=True,
    targets=(
        Target("ray.rllib.policy.torch_policy:TorchPolicy.get_weights", _get_weights, needs="torch"),
        Target("ray.rllib.policy.torch_policy_v2:TorchPolicyV2.get_weights", _get_weights, needs="torch"),
    ),
)
