"""The forms that `reset` and `step` have had, and how to get from any of them to the one that is wanted.

Each function returns the very object that it was given if that has the wanted form already.
"""

import functools
import inspect
from typing import Any, Callable, Dict, FrozenSet, Iterator, Optional

import numpy as np

from safe_rllib.core.errors import EnvError
from safe_rllib.envs import spaces

ALL = "__all__"
TIMED_OUT = "TimeLimit.truncated"
_ANY_KEYWORD = "**"


def five_parts(step: Any) -> Any:
    """Observation, reward, terminated, truncated and info."""
    if len(step) == 5:
        return step if step[4] is not None else (*step[:4], {})
    if len(step) != 4:
        raise EnvError(f"An env's step() must return 4 or 5 values, not {len(step)}.")
    observation, reward, done, info = step
    if info is None:
        info = {}
    if done and info.get(TIMED_OUT):
        return observation, reward, False, True, info
    return observation, reward, bool(done), False, info


def four_parts(step: Any) -> Any:
    """Observation, reward, done and info."""
    if len(step) == 4 and step[3] is not None:
        return step
    observation, reward, terminated, truncated, info = five_parts(step)
    if truncated:
        return observation, reward, True, {**info, TIMED_OUT: not terminated}
    return observation, reward, terminated, info


def five_parts_by_agent(step: Any) -> Any:
    if len(step) != 4:
        return five_parts(step)
    observations, rewards, dones, infos = step
    infos = {agent: {} if info is None else info for agent, info in (infos or {}).items()}
    timed_out = {agent for agent, info in infos.items() if isinstance(info, dict) and info.get(TIMED_OUT)}
    if timed_out:
        timed_out.add(ALL)
    truncated = {agent: bool(done) and agent in timed_out for agent, done in dones.items()}
    terminated = {agent: bool(done) and agent not in timed_out for agent, done in dones.items()}
    return observations, rewards, terminated, truncated, infos


def four_parts_by_agent(step: Any) -> Any:
    if len(step) == 4:
        return step
    observations, rewards, terminated, truncated, infos = five_parts(step)
    dones = {
        agent: bool(terminated.get(agent) or truncated.get(agent)) for agent in {**terminated, **truncated}
    }
    infos = dict(infos)
    for agent in observations:
        if (truncated.get(agent) or truncated.get(ALL)) and not terminated.get(agent):
            infos[agent] = {**infos.get(agent, {}), TIMED_OUT: True}
    return observations, rewards, dones, infos


def with_info(first: Any, space: Any) -> Any:
    """What `reset` has returned, as an observation and an info."""
    if not (isinstance(first, tuple) and len(first) == 2 and isinstance(first[1], (dict, type(None)))):
        return first, {}
    if first[1] is None:
        return first[0], {}
    may_look_alike = spaces.kind_of(space) == "Tuple" and len(space.spaces) == 2
    if may_look_alike and spaces.kind_of(space[1]) == "Dict" and set(space[1].spaces) <= set(first[1]):
        return first, {}
    return first


def layers(env: Any) -> Iterator[Any]:
    """`env`, and what it wraps, from the outside in."""
    yield env
    if any(kind.__name__ == "Wrapper" for kind in type(env).__mro__):
        yield from layers(env.env)


def takes(env: Any, keyword: str, method: str = "reset") -> bool:
    """Whether the method has this parameter. A wrapper that takes any keyword passes it on."""
    for layer in layers(env):
        parameters = _parameters(getattr(type(layer), method))
        if keyword in parameters or _ANY_KEYWORD not in parameters:
            return keyword in parameters
    return keyword != "return_info"


def reset(env: Any, seed: Optional[int] = None, options: Optional[Dict[str, Any]] = None) -> Any:
    """Reset `env`, giving it the seed in each way that it takes one."""
    keywords: Dict[str, Any] = {"return_info": True} if takes(env, "return_info") else {}
    if takes(env, "options"):
        keywords["options"] = options
    elif options:
        raise EnvError(f"The reset() of {type(env).__name__} takes no options, but was given {options}.")
    if takes(env, "seed"):
        keywords["seed"] = seed
    if seed is not None:
        _seed(env, int(seed), will_be_passed="seed" in keywords)
    return env.reset(**keywords)


def seedable(env: Any) -> Any:
    """The outermost layer that has a `seed` method of its own, if there is one."""
    for layer in layers(env):
        own_classes = (kind for kind in type(layer).__mro__ if kind.__name__ not in ("Env", "Wrapper"))
        if any("seed" in vars(kind) for kind in own_classes) and callable(layer.seed):
            return layer
    return None


def _seed(env: Any, seed: int, will_be_passed: bool) -> None:
    *_, layer = layers(env)
    if seedable(env) is not None:
        seedable(env).seed(seed)
    elif will_be_passed or not hasattr(type(layer), "np_random"):
        return
    elif isinstance(layer.np_random, np.random.RandomState):
        layer.np_random.seed(seed)
    else:  # The generator that the env has from its base class.
        layer.np_random = type(layer.np_random)(np.random.PCG64(seed))


@functools.lru_cache(maxsize=256)
def _parameters(function: Callable[..., Any]) -> FrozenSet[str]:
    parameters = inspect.signature(function).parameters.values()
    return frozenset(_ANY_KEYWORD if p.kind is p.VAR_KEYWORD else p.name for p in parameters)
