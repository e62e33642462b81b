"""Makes torch's checks of distribution arguments end in a skipped update, or in the real cause.

Symptom: "Expected parameter loc ... but found invalid values", from a loss or while sampling.
Cause: one NaN row makes a distribution's constructor raise before there is any gradient to judge.
In a guarded update the error is held back, and raised after all if the gradients prove sound.
While a policy acts there is nothing to skip, so the error is given its cause.
Upstream: https://github.com/pytorch/pytorch/blob/main/torch/distributions/distribution.py

Valid arguments are recognised faster than torch does it, which pays for the other guards.
"""

import sys
import traceback
from typing import Any

from safe_rllib.core.errors import ActionError
from safe_rllib.core.ledger import policy_id_of
from safe_rllib.core.patcher import Args, Kwargs, Original
from safe_rllib.core.shim import Shim, Target
from safe_rllib.shims.updates._diagnosis import find_cause
from safe_rllib.shims.updates._distributions import has_valid_parameters, is_valid_sample
from safe_rllib.shims.updates._torch import current_update, trainable_weights


def _construct(wrapped: Original, distribution: Any, args: Args, kwargs: Kwargs) -> None:
    if kwargs["validate_args"] is None and distribution._validate_args and has_valid_parameters(distribution):
        wrapped(**{**kwargs, "validate_args": False})
        del distribution._validate_args  # Its samples are still checked.
    else:
        _check(wrapped, distribution, args, kwargs)


def _validate_sample(wrapped: Original, distribution: Any, args: Args, kwargs: Kwargs) -> None:
    if not is_valid_sample(kwargs["value"], distribution):
        _check(wrapped, distribution, args, kwargs)


def _check(wrapped: Original, distribution: Any, args: Args, kwargs: Kwargs) -> None:
    try:
        wrapped(*args, **kwargs)
    except ValueError as error:
        if "invalid values" not in str(error):
            raise
        update = current_update.get()
        if update is None:
            _explain_if_acting(distribution, error)
            raise
        update.objection = update.objection or error


def _explain_if_acting(distribution: Any, error: ValueError) -> None:
    """Look up the stack for the policy and its input, so that healthy steps need record nothing."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "_compute_action_helper":
            names = frame.f_locals
            policy = names["self"]
            batch = {
                "obs": names["input_dict"].get("obs"),
                "actions": vars(distribution).get("loc"),
                "action_dist_inputs": names.get("dist_inputs"),
            }
            raise ActionError(
                f"Policy {policy_id_of(policy)!r} cannot act: {str(error).partition(', but')[0]}.\n"
                + find_cause(batch, trainable_weights(policy.model)).description
            ) from error


_DISTRIBUTION = "torch.distributions.distribution:Distribution"

SHIM = Shim(
    name="distribution_checks",
    summary="Turns torch's 'Expected parameter' errors into a skipped update, or gives them their cause.",
    targets=(
        Target(
            f"{_DISTRIBUTION}.__init__",
            _construct,
            ("validate_args",),
            needs="torch",
            unless="validate_args is False",
        ),
        Target(f"{_DISTRIBUTION}._validate_sample", _validate_sample, ("value",), needs="torch"),
    ),
)
