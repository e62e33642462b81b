"""Lets the new stack take the multi-agent steps that the old one took, and keeps an agent's last reward.

Symptom: "Agent ... acted (and received next obs), but did NOT receive any reward", or "did NOT receive a
last (truncation) observation". The penalty of an agent that ends just after a sample boundary is lost.
One that ends just before it causes a KeyError with its id.
Cause: the new stack's episodes demand what the old stack filled in. And `cut()` forgets each agent's last
observation, without which its final step is dropped.
Upstream: https://github.com/ray-project/ray/issues/49381
"""

from types import SimpleNamespace
from typing import Any

from safe_rllib.core import releases
from safe_rllib.core.patcher import Args, Kwargs, Original, View
from safe_rllib.core.shim import Shim, Target
from safe_rllib.envs.protocol import ALL

_ENDED = SimpleNamespace(is_done=True)


def _add_step(wrapped: Original, episode: Any, args: Args, kwargs: Kwargs) -> Any:
    observations, rewards, truncated = kwargs["observations"], kwargs["rewards"], kwargs["truncateds"] or {}
    if any(truncated.values()):
        waiting = {*kwargs["actions"], *episode._hanging_actions_end}.difference(observations)
        last = {
            agent: releases.last_observation(episode.agent_episodes[agent])
            for agent in waiting
            if truncated.get(agent) or truncated.get(ALL)
        }
        observations = kwargs["observations"] = {**observations, **last}
    unpaid = [agent for agent in kwargs["actions"] if agent in observations and agent not in rewards]
    if unpaid:
        kwargs["rewards"] = {**rewards, **dict.fromkeys(unpaid, 0.0)}
    gone = [agent for agent, own in episode.agent_episodes.items() if own.is_done]
    if gone:  # Many envs go on listing them, with no reward.
        kwargs["rewards"] = {
            agent: own for agent, own in kwargs["rewards"].items() if own or agent not in gone
        }
        kwargs["infos"] = {agent: own for agent, own in (kwargs["infos"] or {}).items() if agent not in gone}
    return wrapped(**kwargs)


def _cut(wrapped: Original, episode: Any, args: Args, kwargs: Kwargs) -> Any:
    successor = wrapped(*args, **kwargs)
    for agent, own in successor.agent_episodes.items():
        before = episode.agent_episodes[agent]
        own._last_added_observation = before._last_added_observation
        own._last_added_infos = before._last_added_infos
    return successor


def _unbatch(wrapped: Original, connector: Any, args: Args, kwargs: Kwargs) -> Any:
    """A sample's first actions are computed also for agents that ended in the last step before the cut."""
    rows = kwargs["shared_data"].get("memorized_map_structure")
    if isinstance(rows, dict) and not all(kwargs["episodes"]):  # An episode with no steps is false.
        ended = {agent: _ENDED for pairs in rows.values() for _, agent in pairs}
        kwargs["episodes"] = [
            View(own, agent_episodes={**ended, **own.agent_episodes}) if own.agent_episodes else own
            for own in kwargs["episodes"]
        ]
    return wrapped(**kwargs)


_EPISODE = "ray.rllib.env.multi_agent_episode:MultiAgentEpisode"

SHIM = Shim(
    name="agent_steps",
    summary="Fills in what a multi-agent env leaves out, and keeps a last reward at a sample boundary.",
    corrects=True,
    targets=(
        Target(f"{_EPISODE}.add_env_step", _add_step, ("actions", "rewards", "truncateds"), since=(2, 11)),
        Target(f"{_EPISODE}.cut", _cut, since=(2, 41)),
        Target(
            "ray.rllib.connectors.module_to_env.unbatch_to_individual_items:UnBatchToIndividualItems.__call__",
            _unbatch,
            ("episodes", "shared_data"),
            since=(2, 41),
            before=(2, 58),
        ),
    ),
)
