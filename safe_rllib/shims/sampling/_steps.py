"""Puts an env's step to the `Monitor` and writes back its mends, for each form that a step can have.

A step is a sequence of parts: observations, rewards, one or two kinds of end, and infos.
"""

from typing import Any, Optional, Sequence, Tuple

import numpy as np
import tree

from safe_rllib.envs import values
from safe_rllib.shims.sampling._monitor import ALL, ONLY_AGENT, Monitor

Step = Sequence[Any]

_TRUNCATION = (False, True)  # Terminated, and truncated. Before gymnasium, Ray has one kind of end only.


def mend_agents(monitor: Monitor, env_id: Any, step: Step) -> Optional[Tuple[Any, ...]]:
    """For one env whose parts are dicts by agent. Returns `None` if the step is good."""
    ends, ended = step[2:-1], []
    if any(ends[0].values()) or any(ends[-1].values()):
        ended = [agent for flags in ends for agent, is_done in flags.items() if is_done]
    mend = monitor.observe(env_id, step[0], step[1], ended)
    if mend is None:
        return None
    if not mend.truncates:
        return (mend.observations, *step[1:])
    agents = list(mend.observations)
    ends = [dict.fromkeys((*agents, ALL), flag) for flag in _TRUNCATION[-len(ends) :]]
    infos = {agent: step[-1].get(agent, {}) for agent in agents}
    return (mend.observations, dict.fromkeys(agents, 0.0), *ends, infos)


def mend_one(monitor: Monitor, env_id: Any, step: Step) -> Optional[Tuple[Any, ...]]:
    """For one single-agent env. Returns `None` if the step is good."""
    observation, reward, *ends, info = step
    mend = monitor.observe(env_id, {ONLY_AGENT: observation}, {ONLY_AGENT: reward}, (ALL,) * any(ends))
    if mend is None:
        return None
    rest = (0.0, *_TRUNCATION[-len(ends) :], info) if mend.truncates else step[1:]
    return (mend.observations[ONLY_AGENT], *rest)


def mend_first(monitor: Monitor, env_id: Any, observation: Any, is_multi_agent: bool) -> Any:
    """For what one env's `reset` has returned."""
    monitor.forget(env_id)
    mend = monitor.observe(env_id, observation if is_multi_agent else {ONLY_AGENT: observation}, {}, ())
    if mend is None:
        return observation
    return mend.observations if is_multi_agent else mend.observations[ONLY_AGENT]


def mend_first_rows(monitor: Monitor, observations: Any) -> Any:
    """For what a single-agent vector env's `reset` has returned."""
    for index, row in enumerate(list(values.rows(observations))):
        mended = mend_first(monitor, index, row, is_multi_agent=False)
        observations = observations if mended is row else _with_row(observations, index, mended)
    return observations


def mend_rows(monitor: Monitor, vector_env: Any, step: Step) -> Step:
    """For a single-agent vector env, whose parts have one row for each env."""
    observations, rewards, terminated, truncated, infos = step
    if monitor.accept_batch(step, np.asarray(rewards).tolist(), values.rows):
        return step
    parts = list(step[:4])
    for index, row in enumerate(zip(values.rows(observations), rewards, terminated, truncated)):
        mended = mend_one(monitor, index, (*row, None))
        if mended is not None:
            parts = [_with_row(part, index, value) for part, value in zip(parts, mended)]
            if mended[3]:
                _reset_next(vector_env, index)
    return (*parts, infos)


def mend_lists(monitor: Monitor, step: Step) -> Step:
    """For the old stack's single-agent vector env, whose parts are lists. Its sampler resets the envs."""
    if monitor.accept_batch(step, [*map(values.number, step[1])], list):
        return step
    rows = [mend_one(monitor, index, own) or own for index, own in enumerate(zip(*step))]
    return tuple(map(list, zip(*rows)))


def mend_lists_by_agent(monitor: Monitor, vector_env: Any, step: Step) -> Step:
    """For a multi-agent vector env, whose parts are lists of dicts."""
    for index, own in enumerate(zip(*step)):
        mended = mend_agents(monitor, index, own)
        if mended is not None:
            step = tuple([*part[:index], new, *part[index + 1 :]] for part, new in zip(step, mended))
            if mended[3].get(ALL):
                _reset_next(vector_env, index)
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
