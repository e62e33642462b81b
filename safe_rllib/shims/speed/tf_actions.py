"""Computes a static-graph policy's actions by the short way, which pays for the env checks.

Symptom: none. The actions are the same.
Cause: at every env step, the session checks and sorts the same fetches and feeds again.
Upstream: https://github.com/ray-project/ray/blob/master/rllib/policy/tf_policy.py
"""

import functools
from typing import Any

from safe_rllib.core.patcher import Args, Kwargs, Original, View
from safe_rllib.core.sessions import Runner
from safe_rllib.core.shim import Shim, Target

_RUNNER = "_safe_rllib_runner"


def _build_actions(wrapped: Original, policy: Any, args: Args, kwargs: Kwargs) -> Any:
    runner = policy.__dict__.get(_RUNNER) or vars(policy).setdefault(_RUNNER, Runner())
    builder = kwargs["builder"]
    builder.session = View(builder.session, run=functools.partial(runner, builder.session))
    return wrapped(**kwargs)


SHIM = Shim(
    name="tf_actions",
    summary="Computes a static-graph policy's actions by the short way, which pays for the env checks.",
    targets=(
        Target(
            "ray.rllib.policy.tf_policy:TFPolicy._build_compute_actions",
            _build_actions,
            ("builder",),
            needs="tensorflow",
        ),
    ),
)
