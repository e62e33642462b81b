"""Copies each observation that RLlib would keep by reference.

Symptom: a run learns nothing, and every stored observation of an episode equals its last.
Cause: the env writes each observation into the same array. Only the new stack's single-agent runner copies.
Upstream: https://github.com/ray-project/ray/blob/master/rllib/env/vector_env.py
"""

from typing import Any

import numpy as np

from safe_rllib.core import releases
from safe_rllib.core.patcher import Args, Kwargs, Original
from safe_rllib.core.shim import Shim, Target


def copied(value: Any) -> Any:
    """`copy.deepcopy` for nests of arrays, at a tenth of its cost."""
    kind = type(value)
    if kind is np.ndarray:
        return value.copy("K")
    if isinstance(value, dict):
        value = value.copy()
        for key, part in value.items():
            value[key] = copied(part)
        return value
    return kind(map(copied, value)) if kind in (list, tuple) else value


def _poll(wrapped: Original, env: Any, args: Args, kwargs: Kwargs) -> Any:
    observations, *rest = wrapped()
    return (copied(observations), *rest)


def _poll_vector(wrapped: Original, env: Any, args: Args, kwargs: Kwargs) -> Any:
    """Its observations are cheaper to copy while they are still a list."""
    if type(env.new_obs) is not list or not getattr(env, "first_reset_done", True):  # It is about to reset.
        return _poll(wrapped, env, args, kwargs)
    env.new_obs = [row.copy("K") if type(row) is np.ndarray else copied(row) for row in env.new_obs]
    return wrapped()


def _try_reset(wrapped: Original, env: Any, args: Args, kwargs: Kwargs) -> Any:
    first = wrapped(*args, **kwargs)
    return (copied(first[0]), first[1]) if releases.uses_gymnasium() else copied(first)


def _add_to_episode(wrapped: Original, episode: Any, args: Args, kwargs: Kwargs) -> Any:
    kwargs["observations"] = copied(kwargs["observations"])
    return wrapped(**kwargs)


_VECTOR = "ray.rllib.env.vector_env:VectorEnvWrapper"
_MULTI_AGENT = "ray.rllib.env.multi_agent_env:MultiAgentEnvWrapper"
_EPISODE = "ray.rllib.env.multi_agent_episode:MultiAgentEpisode"

SHIM = Shim(
    name="observation_copies",
    summary="Keeps an env that reuses its observation buffer from overwriting stored rows.",
    corrects=True,
    targets=(
        Target(f"{_VECTOR}.poll", _poll_vector),
        Target(f"{_VECTOR}.try_reset", _try_reset),
        Target(f"{_MULTI_AGENT}.poll", _poll),
        Target(f"{_MULTI_AGENT}.try_reset", _try_reset),
        Target(f"{_EPISODE}.add_env_reset", _add_to_episode, ("observations",), since=(2, 10)),
        Target(f"{_EPISODE}.add_env_step", _add_to_episode, ("observations",), since=(2, 10)),
    ),
)
