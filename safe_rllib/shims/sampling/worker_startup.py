"""Stops the build with the workers' own error when every one of them has raised in its constructor.

Symptom: "IndexError: list index out of range" in `get_spaces`, when a model or env cannot be made.
Cause: with fault tolerance on, RLlib only logs a worker that fails to start, and goes on without any.
Upstream: https://github.com/ray-project/ray/blob/master/rllib/env/env_runner_group.py
"""

from typing import Any

from safe_rllib.core import releases
from safe_rllib.core.errors import SamplingError
from safe_rllib.core.patcher import Args, Kwargs, Original
from safe_rllib.core.shim import Shim, Target

_SECONDS_TO_ANSWER = 10.0


def _add_workers(wrapped: Original, group: Any, args: Args, kwargs: Kwargs) -> None:
    import ray

    wrapped(*args, **kwargs)
    if not kwargs["num_workers"] or group.num_healthy_remote_workers():
        return
    try:
        ray.get(releases.actors_of(group)[-1].ping.remote(), timeout=_SECONDS_TO_ANSWER)
    except ray.exceptions.RayError as error:
        if getattr(error, "actor_init_failed", False):  # Ray restarts a worker that was only lost.
            raise SamplingError(f"No worker could be started. {error}") from error


SHIM = Shim(
    name="worker_startup",
    summary="Stops the build with the workers' own error when none of them can be started.",
    targets=(  # Earlier releases raise the worker's error.
        Target(
            "ray.rllib.env.env_runner_group:EnvRunnerGroup.add_workers",
            _add_workers,
            ("num_workers",),
            (2, 38),
        ),
    ),
)
