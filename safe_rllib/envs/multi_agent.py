"""The adapter that gives a multi-agent env the API of the installed Ray."""

from numbers import Integral
from typing import Any, Dict, List, Optional, Sequence

from ray.rllib.env.multi_agent_env import MultiAgentEnv

from safe_rllib.core import releases
from safe_rllib.envs import protocol, spaces
from safe_rllib.envs.adapter import Adapter
from safe_rllib.envs.protocol import ALL

_SPACES = ("observation_space", "action_space")


def declared_agents(env: Any) -> List[Any]:
    """The ids of all agents, from wherever the env lists them."""
    core = getattr(env, "unwrapped", env)
    for name in ("possible_agents", "_agent_ids", "observation_spaces", "agents"):
        listed = getattr(core, name, None)
        if not isinstance(listed, (list, tuple, set, dict, range)):
            continue
        if listed and all(isinstance(agent, (str, Integral, tuple)) for agent in listed):
            return sorted(listed, key=str) if isinstance(listed, set) else list(listed)
    return []


def is_by_agent(space: Any, agents: List[Any]) -> bool:
    return spaces.kind_of(space) == "Dict" and set(agents) <= set(space.spaces)


class MultiAgentAdapter(Adapter, MultiAgentEnv):  # type: ignore[misc]
    """Lists its agents and their spaces in every way in which some release looks for them."""

    def __init__(self, env: Any, **options: Any) -> None:
        super().__init__(env, **options)
        library = releases.env_library()
        self.__dict__["_latest"] = {}  # The last observation of each agent that has not ended.
        self._convert_spaces(library)
        agents = declared_agents(env) or self._first_agents()
        self.__dict__.update(agents=list(agents), possible_agents=list(agents), _agent_ids=set(agents))
        observation_spaces = spaces.convert(self._by_agent("observation_space"), library)
        own = self._by_agent("action_space")
        action_spaces = own and {agent: self._convert_actions(space, library) for agent, space in own.items()}
        self.__dict__.update(observation_spaces=observation_spaces, action_spaces=action_spaces)
        self.list_spaces_by_agent([name for name in _SPACES if self.__dict__[name] is None])
        observes, acts = (is_by_agent(space, agents) for space in (self.observation_space, self.action_space))
        self.__dict__.update(
            _obs_space_in_preferred_format=observes,
            _action_space_in_preferred_format=acts,
            _spaces_in_preferred_format=observes and acts,
        )

    def reset(self, *, seed: Optional[int] = None, options: Optional[Dict[str, Any]] = None) -> Any:
        first = self._reset(seed, options)
        self._latest = dict(first[0])
        return first if releases.uses_gymnasium() else first[0]

    def step(self, action_dict: Dict[Any, Any]) -> Any:
        by_agent = self.action_spaces or {}
        actions = {
            agent: spaces.shift_back(action, by_agent.get(agent, self.action_space))
            for agent, action in action_dict.items()
        }
        observations, rewards, terminated, truncated, infos = protocol.five_parts_by_agent(
            self.env.step(actions)
        )
        if self._count_step() and not terminated.get(ALL):
            truncated = {**truncated, ALL: True}
        if any(truncated.values()):  # Before Ray 2.41, an episode keeps no raw observation to repeat.
            cut = (agent for agent in self._latest if truncated.get(agent) or truncated.get(ALL))
            observations = {**{agent: self._latest[agent] for agent in cut}, **observations}
        self._latest = {
            agent: seen
            for agent, seen in {**self._latest, **observations}.items()
            if not (terminated.get(agent) or truncated.get(agent))
        }
        step = self._fitted(observations), rewards, terminated, truncated, infos
        return step if releases.uses_gymnasium() else protocol.four_parts_by_agent(step)

    def list_spaces_by_agent(self, names: Sequence[str] = _SPACES) -> None:
        """Early EnvRunners cannot take one space that all agents share."""
        library = releases.env_library()
        for name in names:
            by_agent = self.__dict__[f"{name}s"]
            if by_agent:
                self.__dict__[name] = library.spaces.Dict(list(by_agent.items()))

    def action_space_sample(self, agent_ids: Any = None) -> Dict[Any, Any]:
        """Early releases check an env with this, and their own gives up on a space that all agents share."""
        by_agent = self.action_spaces or {}
        return {agent: by_agent[agent].sample() for agent in agent_ids or by_agent if agent in by_agent}

    def _fitted(self, observations: Any) -> Any:
        by_agent = self.observation_spaces or {}
        return {agent: spaces.fitted(seen, by_agent.get(agent)) for agent, seen in observations.items()}

    def _first_agents(self) -> List[Any]:
        agents = list(protocol.with_info(protocol.reset(self.env), None)[0])
        space: Any = self.action_space
        return list(space.spaces) if is_by_agent(space, agents) else agents

    def _by_agent(self, name: str) -> Optional[Dict[Any, Any]]:
        listed = getattr(self.env, f"{name}s", None)
        space: Any = getattr(self.env, name, None)
        if isinstance(listed, dict):
            return listed
        if is_by_agent(space, self.agents):
            return dict(space.spaces)
        return None if space is None else dict.fromkeys(self.agents, space)
