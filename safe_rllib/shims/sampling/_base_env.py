"""Wrappers for the methods of the old stack's envs. Each is named after the method that it guards."""

import functools
from typing import Any, Callable, List, Tuple

from safe_rllib.core import releases
from safe_rllib.core.patcher import Args, Kwargs, Original, Wrapper, first_argument
from safe_rllib.shims.sampling import _steps
from safe_rllib.shims.sampling._monitor import Monitor


def _vector_step(monitor: Monitor, step: Original, _: Any, args: Args, kwargs: Kwargs) -> Any:
    monitor.check_actions(args[0])
    return _steps.mend_lists(monitor, step(*args, **kwargs))


def _vector_reset(monitor: Monitor, reset: Original, _: Any, args: Args, kwargs: Kwargs) -> Any:
    def mend(rows: Any) -> Any:
        return [  # Most vector envs have gone through `reset_at`.
            row if monitor.is_open(index) else _steps.mend_first(monitor, index, row, False)
            for index, row in enumerate(rows)
        ]

    monitor.forget_all()
    return _map_observations(mend, reset(*args, **kwargs))


def _reset_at(monitor: Monitor, reset: Original, _: Any, args: Args, kwargs: Kwargs) -> Any:
    index = (args[0] if args else kwargs.get("index")) or 0
    return _map_observations(
        lambda row: _steps.mend_first(monitor, index, row, False), reset(*args, **kwargs)
    )


def _poll(monitor: Monitor, poll: Original, *_: Any) -> Any:
    results = poll()
    *parts, _off_policy_actions = results
    for env_id, observations in parts[0].items():
        if isinstance(observations, Exception):
            monitor.forget(env_id)
            continue
        mended = _steps.mend_agents(monitor, env_id, [part.get(env_id, {}) for part in parts])
        for part, new in zip(parts, mended) if mended else ():
            part[env_id] = new
    return results


def _try_reset(monitor: Monitor, reset: Original, _: Any, args: Args, kwargs: Kwargs) -> Any:
    def mend(by_env: Any) -> Any:
        for env_id, observations in by_env.items() if isinstance(by_env, dict) else ():
            if isinstance(observations, dict):
                by_env[env_id] = _steps.mend_first(monitor, env_id, observations, True)
        return by_env

    monitor.forget(first_argument(args, kwargs))
    return _map_observations(mend, reset(*args, **kwargs))


def _send_actions(monitor: Monitor, send: Original, _: Any, args: Args, kwargs: Kwargs) -> Any:
    monitor.check_actions(first_argument(args, kwargs))
    return send(*args, **kwargs)


def _map_observations(mend: Callable[[Any], Any], reset: Any) -> Any:
    return (mend(reset[0]), *reset[1:]) if releases.uses_gymnasium() and reset is not None else mend(reset)


def guards(monitor: Monitor, base_env: Any) -> List[Tuple[Any, str, Wrapper]]:
    """Each object, method and wrapper. A vector env's steps are cheaper to check before they are dicts."""
    wrappers: Tuple[Callable[..., Any], ...] = (_poll, _try_reset, _send_actions)
    if hasattr(base_env, "vector_env"):
        base_env, wrappers = base_env.vector_env, (_vector_step, _vector_reset, _reset_at)
    return [(base_env, wrapper.__name__[1:], functools.partial(wrapper, monitor)) for wrapper in wrappers]
