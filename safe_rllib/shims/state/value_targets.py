"""Corrects the value targets of PPO and MARWIL on the new stack.

Symptom: none but a lower return, above all on envs with a time limit.
Cause: RLlib appends a row to each episode, to hold the value of its last observation, and then flags that
row so that `compute_value_targets` takes the value for 0. With lambda below 1, the next episode leaks in too.
Upstream: https://github.com/ray-project/ray/issues/57683

The original function gets flags that it handles correctly.
"""

import sys
from typing import Any, Tuple

import numpy as np

from safe_rllib.core import releases
from safe_rllib.core.ledger import ledger_of
from safe_rllib.core.patcher import Args, Kwargs, Original, intercept_shared
from safe_rllib.core.shim import Shim, Target

_HAS_ADDED_ROWS = "_added_loss_mask_for_valid_episode_ts"


def ends(terminateds: Any) -> Tuple[Any, Any]:
    """Which rows were appended, and which of those follow a termination.

    RLlib flags each appended row, and the step before it if that terminated.
    """
    is_added, follows_termination = np.zeros((2, len(terminateds)), bool)
    for row in np.flatnonzero(terminateds)[::-1]:
        if row + 1 < len(terminateds) and is_added[row + 1]:
            follows_termination[row + 1] = True
        else:
            is_added[row] = True
    return is_added, follows_termination


def _targets(wrapped: Original, _: None, args: Args, kwargs: Kwargs) -> Any:
    is_added, follows_termination = ends(kwargs["terminateds"])
    targets = wrapped(**{**kwargs, "terminateds": follows_termination, "truncateds": is_added})
    # The loss leaves the appended rows out, but they count when advantages are standardised.
    targets[is_added] = kwargs["values"][is_added]
    return targets


def _early_targets(wrapped: Original, _: None, args: Args, kwargs: Kwargs) -> Any:
    """Here the appended row has the episode's own flags, and only a termination goes wrong."""
    return wrapped(**{**kwargs, "truncateds": np.logical_or(kwargs["truncateds"], kwargs["terminateds"])})


def _estimate(wrapped: Original, connector: Any, args: Args, kwargs: Kwargs) -> Any:
    if not (kwargs.get("shared_data") or {}).get(_HAS_ADDED_ROWS):
        return wrapped(*args, **kwargs)
    with intercept_shared(sys.modules[wrapped.__module__], "compute_value_targets", _targets):
        return wrapped(*args, **kwargs)


def _estimate_in_learner(wrapped: Original, learner: Any, args: Args, kwargs: Kwargs) -> Any:
    with intercept_shared(sys.modules[wrapped.__module__], "compute_value_targets", _early_targets):
        return wrapped(*args, **kwargs)


def _build(wrapped: Original, algorithm: Any, args: Args, kwargs: Kwargs) -> None:
    wrapped(*args, **kwargs)
    if (
        releases.uses_runners(algorithm)
        and "use_gae" in algorithm.config
        and not releases.is_asynchronous(algorithm)
    ):
        ledger_of(algorithm).remark(
            "value targets",
            "This Ray computes wrong value targets at the ends of episodes. They are being corrected, so "
            "results differ from stock RLlib's.",
        )


SHIM = Shim(
    name="value_targets",
    summary="Corrects the new stack's value targets at time limits, fragment ends and terminations.",
    corrects=True,
    targets=(
        Target("ray.rllib.algorithms.algorithm:Algorithm.__init__", _build, since=(2, 10), before=(2, 56)),
        Target(
            "ray.rllib.algorithms.ppo.ppo_learner:PPOLearner._compute_gae_from_episodes",
            _estimate_in_learner,
            since=(2, 10),
            before=(2, 36),
        ),
        Target(
            "ray.rllib.connectors.learner.general_advantage_estimation:GeneralAdvantageEstimation.__call__",
            _estimate,
            since=(2, 36),
            before=(2, 56),
        ),
    ),
)
