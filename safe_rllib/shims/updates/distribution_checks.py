"""Lets a bad batch reach the gradient guard, instead of dying in torch's argument checks on the way.

Symptom: "Expected parameter logits ... but found invalid values", raised from the loss.
Cause: one NaN row makes a distribution's constructor raise before there is any gradient to judge.
The error is held back during a guarded update, and raised after all if the gradients prove sound.
Upstream: https://github.com/pytorch/pytorch/blob/main/torch/distributions/distribution.py
"""

from typing import Any

from safe_rllib.core.patcher import Args, Kwargs, Original
from safe_rllib.core.shim import Shim, Target
from safe_rllib.shims.updates._torch import current_update


def _hold_back(wrapped: Original, distribution: Any, args: Args, kwargs: Kwargs) -> None:
    try:
        wrapped(*args, **kwargs)
    except ValueError as error:
        update = current_update.get()
        if update is None or "invalid values" not in str(error):
            raise
        update.objection = update.objection or error


_DISTRIBUTION = "torch.distributions.distribution:Distribution"

SHIM = Shim(
    name="distribution_checks",
    summary="Lets a batch with a NaN row be skipped, where torch's distributions would raise in the loss.",
    targets=(
        Target(f"{_DISTRIBUTION}.__init__", _hold_back, needs="torch"),
        Target(f"{_DISTRIBUTION}._validate_sample", _hold_back, needs="torch"),
    ),
)
