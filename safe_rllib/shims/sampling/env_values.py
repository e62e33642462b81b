"""Ends an episode at its last good step when the env returns NaN or infinity.

Symptom: NaN weights or a run that learns nothing, with nothing to say where the NaN came from.
Cause: RLlib passes env values on unchecked. One bad reward spoils a whole batch's advantages, and one bad
observation spoils an observation filter for good.
Upstream: https://github.com/ray-project/ray/blob/master/rllib/env/env_runner.py

The envs themselves are not wrapped. Each function here puts one stack's results to the `Monitor`.
"""

import functools
import threading
from typing import Any, Dict, List, Optional, Sequence, Tuple

import numpy as np
import tree

from safe_rllib.core.patcher import Args, Kwargs, Original, first_argument, intercept
from safe_rllib.core.shim import Shim, Target
from safe_rllib.shims.sampling._monitor import ALL, Monitor

_MONITOR = "_safe_rllib_monitor"
_ONLY_AGENT = "agent0"


def _monitor_of(worker: Any) -> Monitor:
    if _MONITOR not in vars(worker):
        vars(worker)[_MONITOR] = Monitor(worker)
    monitor: Monitor = vars(worker)[_MONITOR]
    return monitor


def _mend_agents(monitor: Monitor, env_id: Any, step: Sequence[Any]) -> Optional[Tuple[Any, ...]]:
    """For a step of dicts by agent: observations, rewards, one or two kinds of end, and infos."""
    observations, rewards, *ends, infos = step
    ended = [agent for flags in ends for agent, is_done in flags.items() if is_done]
    mend = monitor.observe(env_id, observations, rewards, ended)
    if mend is None:
        return None
    if not mend.truncates:
        return (mend.observations, *step[1:])
    agents = list(mend.observations)
    terminated, truncated = (dict.fromkeys((*agents, ALL), flag) for flag in (False, True))
    infos = {agent: infos.get(agent, {}) for agent in agents}
    # Before gymnasium, Ray has one kind of end only.
    return (mend.observations, dict.fromkeys(agents, 0.0), *[terminated, truncated][-len(ends) :], infos)


def _sample(wrapped: Original, worker: Any, args: Args, kwargs: Kwargs) -> Any:
    """The old stack, in which every kind of env is a `BaseEnv`."""
    sampler = vars(worker).get("sampler")
    base_env = getattr(sampler, "base_env", None)
    # Only its client can end an external env's episode, and an asynchronous sampler never pauses.
    if base_env is None or hasattr(base_env, "external_env") or isinstance(sampler, threading.Thread):
        return wrapped(*args, **kwargs)
    monitor = _monitor_of(worker)

    def poll(poll: Original, *_: Any) -> Any:
        results = poll()
        *parts, _off_policy_actions = results
        for env_id, observations in parts[0].items():
            if isinstance(observations, Exception):
                monitor.forget(env_id)
                continue
            for part, mended in zip(
                parts, _mend_agents(monitor, env_id, [p.get(env_id, {}) for p in parts]) or ()
            ):
                part[env_id] = mended
        return results

    def try_reset(reset: Original, _: Any, args: Args, kwargs: Kwargs) -> Any:
        monitor.forget(first_argument(args, kwargs))
        results = reset(*args, **kwargs)
        by_env = results[0] if isinstance(results, tuple) else results
        for env_id, observations in by_env.items() if isinstance(by_env, dict) else ():
            mend = monitor.observe(env_id, observations, {}, ()) if isinstance(observations, dict) else None
            if mend is not None:
                by_env[env_id] = mend.observations
        return results

    def send_actions(send: Original, _: Any, args: Args, kwargs: Kwargs) -> Any:
        monitor.check_actions(first_argument(args, kwargs))
        return send(*args, **kwargs)

    with intercept(base_env, "poll", poll), intercept(base_env, "try_reset", try_reset):  # noqa: SIM117
        with intercept(base_env, "send_actions", send_actions):
            return wrapped(*args, **kwargs)


def _try_env_reset(wrapped: Original, runner: Any, args: Args, kwargs: Kwargs) -> Any:
    observations, infos = wrapped(*args, **kwargs)
    _monitor_of(runner).forget_all()
    return _mend(runner, [observations])[0], infos


def _try_env_step(wrapped: Original, runner: Any, args: Args, kwargs: Kwargs) -> Any:
    """The new stack. Being outside the original, our errors are not taken for the env's."""
    _monitor_of(runner).check_actions(kwargs["actions"])
    results = wrapped(*args, **kwargs)
    return (
        results if isinstance(results, str) else tuple(_mend(runner, list(results)))
    )  # A str tells of a failure.


def _mend(runner: Any, step: List[Any]) -> List[Any]:
    """Mend an EnvRunner's step, or its first observations, whatever form its env gives them."""
    monitor, env = _monitor_of(runner), runner.env
    if not _is_multi_agent(runner.__class__):
        return _mend_batch(monitor, env, step)
    if isinstance(step[0], dict):  # One env, which the runner resets by itself.
        return list(_mend_agents(monitor, 0, _padded(step)) or step)[: len(step)]
    for index in range(len(step[0])):
        mended = _mend_agents(monitor, index, _padded([part[index] for part in step]))
        if mended is not None:
            step = [[*part[:index], new, *part[index + 1 :]] for part, new in zip(step, mended)]
            if mended[3].get(ALL):
                _reset_next(env, index)
    return step


@functools.lru_cache(maxsize=None)
def _is_multi_agent(runner_class: type) -> bool:
    from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner

    return issubclass(runner_class, MultiAgentEnvRunner)


def _rows(batch: Any) -> Any:
    if isinstance(batch, np.ndarray):
        return batch
    from ray.rllib.utils.spaces.space_utils import unbatch

    return unbatch(batch)


def _padded(step: List[Any]) -> List[Any]:
    return step if len(step) > 1 else [step[0], {}, {}, {}, {}]


def _mend_batch(monitor: Monitor, env: Any, step: List[Any]) -> List[Any]:
    rows = _rows(step[0])
    for index in range(len(rows)):
        rewards: Dict[str, Any] = {_ONLY_AGENT: step[1][index]} if len(step) > 1 else {}
        ended = (ALL,) if rewards and (step[2][index] or step[3][index]) else ()
        mend = monitor.observe(index, {_ONLY_AGENT: rows[index]}, rewards, ended)
        if mend is not None:
            row = [mend.observations[_ONLY_AGENT], 0.0, False, True][: 4 if mend.truncates else 1]
            step[: len(row)] = [_with_row(part, index, value) for part, value in zip(step, row)]
            if mend.truncates:
                _reset_next(env, index)
    return step


def _with_row(batch: Any, index: int, row: Any) -> Any:
    def replace(column: Any, value: Any) -> Any:
        column = np.array(column)
        column[index] = value
        return column

    return tree.map_structure(replace, batch, row)


def _reset_next(vector_env: Any, index: int) -> None:
    """Other vector envs cannot be told to. There, the env's next observation opens the new episode."""
    if hasattr(vector_env.unwrapped, "_autoreset_envs"):
        vector_env.unwrapped._autoreset_envs[index] = True


_RUNNER = "ray.rllib.env.env_runner:EnvRunner"

SHIM = Shim(
    name="env_values",
    summary="Ends an episode at its last good step when the env returns NaN or infinity.",
    targets=(
        Target("ray.rllib.evaluation.rollout_worker:RolloutWorker.sample", _sample),
        Target(f"{_RUNNER}._try_env_reset", _try_env_reset, since=(2, 39)),
        Target(f"{_RUNNER}._try_env_step", _try_env_step, ("actions",), since=(2, 39)),
    ),
)
