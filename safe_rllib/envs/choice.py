"""Decides which adapter an env needs, if any."""

import sys
from typing import Any, Optional

from safe_rllib.core import releases
from safe_rllib.core.errors import EnvError
from safe_rllib.envs import spaces, trial

_NEVER_ADAPTED = {"BaseEnv", "VectorEnv", "ExternalEnv", "ActorHandle"}
_ZOO_WRAPPERS = {"PettingZooEnv": "env", "ParallelPettingZooEnv": "par_env"}


def adapt_env(env: Any, *, render_mode: Optional[str] = None) -> Any:
    """Any gym, gymnasium, PettingZoo or multi-agent env, in the API that the installed Ray expects.

    An env that fits already is returned as it is.

    Args:
        render_mode: For an env whose `render` takes the mode as an argument.

    Raises:
        SafeRLlibError: `env` is no env, or has a space that Ray's library cannot express.
    """
    if isinstance(env, type) or not (is_adaptable(env) or _is_a(env, *_NEVER_ADAPTED)):
        raise EnvError(f"adapt_env() takes an env object, with reset() and step(), not {env!r}.")
    return adapt(env, render_mode=render_mode)


def is_adaptable(env: Any) -> bool:
    return not _is_a(env, *_NEVER_ADAPTED) and all(hasattr(type(env), name) for name in ("reset", "step"))


def adapt(env: Any, *, is_new_stack: bool = False, **options: Any) -> Any:
    """`options` are those of `Adapter`."""
    if not is_adaptable(env):
        return env
    if type(env).__name__ in _ZOO_WRAPPERS and not releases.suits_pettingzoo(sys.modules["pettingzoo"]):
        env = getattr(env, _ZOO_WRAPPERS[type(env).__name__])
    if _is_a(env, "AECEnv", "ParallelEnv"):
        from safe_rllib.envs import multi_agent, zoo

        steps = zoo.TurnBased(env) if _is_a(env, "AECEnv") else zoo.Parallel(env)
        return multi_agent.MultiAgentAdapter(steps, **options)
    is_multi_agent = _is_a(getattr(env, "unwrapped", env), "MultiAgentEnv")
    trial.mend_inside_wrappers(env, is_multi_agent)
    if _looks_fitting(env, options) and not (is_multi_agent and _hides_agents(env, is_new_stack)):
        trial.begin(env, is_multi_agent, releases.uses_gymnasium())
        return env
    adapter = _adapter_class(is_multi_agent)(env, **options)
    if is_multi_agent and is_new_stack:
        adapter.list_spaces_by_agent()
    return adapter


def _adapter_class(is_multi_agent: bool) -> Any:
    if is_multi_agent:
        from safe_rllib.envs.multi_agent import MultiAgentAdapter

        return MultiAgentAdapter
    if releases.uses_gymnasium():
        from safe_rllib.envs.adapter import GymnasiumAdapter

        return GymnasiumAdapter
    from safe_rllib.envs.gym_adapter import GymAdapter

    return GymAdapter


def _looks_fitting(env: Any, options: Any) -> bool:
    """All that can be told without calling the env."""
    library = releases.env_library()
    if not isinstance(env, library.Env) or options.get("horizon") or options.get("render_mode"):
        return False
    if releases.uses_gymnasium() and not trial.takes_both_keywords(env):
        return False
    convert_actions = spaces.zero_based if options.get("zero_based") else spaces.convert
    core = vars(getattr(env, "unwrapped", env))
    pairs = [
        (space, convert)
        for name, convert in (("observation_space", spaces.convert), ("action_space", convert_actions))
        for space in (getattr(env, name, None), *_values(core.get(f"{name}s")))
    ]
    return all(convert(space, library) is space for space, convert in pairs)


def _hides_agents(env: Any, is_new_stack: bool) -> bool:
    """Whether the agents or their spaces are listed only where this release does not look."""
    from safe_rllib.envs.multi_agent import declared_agents, is_by_agent

    core = env.unwrapped
    has_dicts, space = (
        bool(_values(getattr(core, "action_spaces", None))),
        getattr(core, "action_space", None),
    )
    if not releases.reads_spaces_by_agent():
        return has_dicts and space is None
    is_shared = not has_dicts and not is_by_agent(space, declared_agents(env))
    return is_new_stack and (is_shared or not (core.agents or core.possible_agents))


def _values(by_agent: Any) -> Any:
    return by_agent.values() if isinstance(by_agent, dict) else ()


def _is_a(env: Any, *names: str) -> bool:
    """By name, since asking with `isinstance` would import packages that the env does not use."""
    return any(kind.__name__ in names for kind in type(env).__mro__)
