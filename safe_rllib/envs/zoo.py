"""Gives PettingZoo's envs, of any version, the steps of a multi-agent env. An adapter does the rest."""

from typing import Any, Dict, Optional, Tuple

from safe_rllib.envs import protocol
from safe_rllib.envs.adapter import Adapter
from safe_rllib.envs.protocol import ALL


class Parallel(Adapter):
    """All agents act at once."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        agents = list(env.possible_agents)
        vars(self).update(
            unwrapped=self,
            possible_agents=agents,
            observation_spaces={agent: env.observation_space(agent) for agent in agents},
            action_spaces={agent: env.action_space(agent) for agent in agents},
        )

    def reset(self, *, seed: Optional[int] = None, options: Optional[Dict[str, Any]] = None) -> Any:
        return protocol.reset(self.env, seed, options)

    def step(self, actions: Dict[Any, Any]) -> Any:
        return self._with_end(*protocol.five_parts_by_agent(self.env.step(actions)))

    def _with_end(self, observations: Any, rewards: Any, terminated: Any, truncated: Any, infos: Any) -> Any:
        is_over, is_cut = not self.env.agents, any(truncated.values())
        ends = {**terminated, ALL: is_over and not is_cut}, {**truncated, ALL: is_over and is_cut}
        return (observations, rewards, *ends, infos)


class TurnBased(Parallel):
    """The AEC API, in which one agent acts at a time, and one that has ended takes a last, empty turn."""

    def reset(self, *, seed: Optional[int] = None, options: Optional[Dict[str, Any]] = None) -> Any:
        protocol.reset(self.env, seed, options)
        agent, last = self.env.agent_selection, protocol.five_parts(self.env.last())
        return {agent: last[0]}, {agent: last[4]}

    def step(self, actions: Dict[Any, Any]) -> Any:
        self.env.step(actions[self.env.agent_selection])
        parts: Tuple[Dict[Any, Any], ...] = ({}, {}, {}, {}, {})
        while self.env.agents and self.env.agent_selection not in parts[0]:
            last = protocol.five_parts(self.env.last())
            for part, value in zip(parts, last):
                part[self.env.agent_selection] = value
            if last[2] or last[3]:
                self.env.step(None)
        return self._with_end(*parts)
