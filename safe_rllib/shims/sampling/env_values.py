"""Ends an episode at its last good step when the env returns NaN or infinity.

Symptom: NaN weights or a run that learns nothing, with nothing to say where the NaN came from.
Cause: RLlib passes env values on unchecked. One bad reward spoils a whole batch's advantages, and one bad
observation spoils an observation filter for good.
Upstream: https://github.com/ray-project/ray/blob/master/rllib/env/env_runner.py

The envs themselves are not wrapped: their results are checked where each kind of worker receives them.
"""

import contextlib
import functools
import threading
from typing import Any

from safe_rllib.core.patcher import Args, Kwargs, Original, first_argument, intercept
from safe_rllib.core.shim import Shim, Target
from safe_rllib.shims.sampling import _base_env, _steps
from safe_rllib.shims.sampling._monitor import Monitor

_MONITOR = "_safe_rllib_monitor"


def _monitor_of(worker: Any) -> Monitor:
    monitor: Monitor = worker.__dict__.get(_MONITOR) or vars(worker).setdefault(_MONITOR, Monitor(worker))
    return monitor


def _sample_base_env(wrapped: Original, worker: Any, args: Args, kwargs: Kwargs) -> Any:
    """The old stack, in which every kind of env is a `BaseEnv`."""
    sampler = vars(worker).get("sampler")
    env = getattr(sampler, "base_env", None)
    # Only its client can end an external env's episode, and an asynchronous sampler never pauses.
    if env is None or hasattr(env, "external_env") or isinstance(sampler, threading.Thread):
        return wrapped(*args, **kwargs)
    with contextlib.ExitStack() as stack:
        for guard in _base_env.guards(_monitor_of(worker), env):
            stack.enter_context(intercept(*guard))
        return wrapped(*args, **kwargs)


def _sample_each_env(wrapped: Original, runner: Any, args: Args, kwargs: Kwargs) -> Any:
    """Early EnvRunners, which call their envs directly. A vector env resets those that we truncate."""
    monitor, is_multi_agent = _monitor_of(runner), hasattr(runner.env.unwrapped, "get_agent_ids")
    mend = _steps.mend_agents if is_multi_agent else _steps.mend_one

    def step(index: int, step: Original, _: Any, args: Args, kwargs: Kwargs) -> Any:
        monitor.check_actions(first_argument(args, kwargs))
        results = step(*args, **kwargs)
        return mend(monitor, index, results) or results

    def reset(index: int, reset: Original, _: Any, args: Args, kwargs: Kwargs) -> Any:
        observation, info = reset(*args, **kwargs)
        return _steps.mend_first(monitor, index, observation, is_multi_agent), info

    envs = [runner.env] if is_multi_agent else getattr(runner.env.unwrapped, "envs", ())
    with contextlib.ExitStack() as stack:
        for index, env in enumerate(envs):
            for wrapper in (step, reset):
                stack.enter_context(intercept(env, wrapper.__name__, functools.partial(wrapper, index)))
        return wrapped(*args, **kwargs)


def _try_env_reset(wrapped: Original, runner: Any, args: Args, kwargs: Kwargs) -> Any:
    from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner

    observations, infos = wrapped(*args, **kwargs)
    monitor = _monitor_of(runner)
    monitor.forget_all()
    if not isinstance(runner, MultiAgentEnvRunner):
        return _steps.mend_first_rows(monitor, observations), infos
    if isinstance(observations, dict):
        return _steps.mend_first(monitor, 0, observations, True), infos
    return [_steps.mend_first(monitor, index, own, True) for index, own in enumerate(observations)], infos


def _try_env_step(wrapped: Original, runner: Any, args: Args, kwargs: Kwargs) -> Any:
    """Later EnvRunners. Being outside the original, our errors are not taken for the env's."""
    monitor, actions = _monitor_of(runner), kwargs["actions"]
    monitor.check_actions(actions)
    step = wrapped(actions)
    if isinstance(step, str):  # It tells of a failure.
        return step
    if isinstance(step[1], dict):  # One multi-agent env, which the runner resets by itself.
        return _steps.mend_agents(monitor, 0, step) or step
    mend = _steps.mend_lists_by_agent if isinstance(step[1][0], dict) else _steps.mend_rows
    return mend(monitor, runner.env, step)


_RUNNER = "ray.rllib.env.env_runner:EnvRunner"
_SINGLE_AGENT = "ray.rllib.env.single_agent_env_runner:SingleAgentEnvRunner"
_MULTI_AGENT = "ray.rllib.env.multi_agent_env_runner:MultiAgentEnvRunner"

SHIM = Shim(
    name="env_values",
    summary="Ends an episode at its last good step when the env returns NaN or infinity.",
    targets=(
        Target("ray.rllib.evaluation.rollout_worker:RolloutWorker.sample", _sample_base_env),
        Target(f"{_SINGLE_AGENT}.sample", _sample_each_env, since=(2, 9), before=(2, 39)),
        Target(f"{_MULTI_AGENT}.sample", _sample_each_env, since=(2, 10), before=(2, 39)),
        Target(f"{_RUNNER}._try_env_reset", _try_env_reset, since=(2, 39)),
        Target(f"{_RUNNER}._try_env_step", _try_env_step, ("actions",), since=(2, 39)),
    ),
)
