"""Adapts whatever env a config names to the API of the installed Ray, in every worker.

Symptom: "does not abide to the new gymnasium-style API", "not enough values to unpack", or an unknown env
id after an upgrade; `horizon` is ignored; `Discrete(3, start=-1)` receives 0, 1 and 2.
Cause: Ray moved from gym to gymnasium in 2.3, and its policies count discrete actions from 0.
Upstream: https://github.com/ray-project/ray/issues/42196
"""

import contextlib
import copy
import functools
import importlib
import importlib.util
from collections import OrderedDict
from typing import Any, Callable, Dict

from safe_rllib.core import releases
from safe_rllib.core.ledger import ledger_of
from safe_rllib.core.patcher import Args, Kwargs, Original, intercept_shared
from safe_rllib.core.shim import Shim, Target
from safe_rllib.envs import choice, spaces


def _adapting(config: Any, is_new_stack: bool) -> Callable[[Any], Any]:
    horizon = releases.setting(config, "ignored_horizon")
    horizon = horizon if horizon and horizon > 0 else None  # Some releases mark it as deprecated with -1.
    return functools.partial(choice.adapt, is_new_stack=is_new_stack, zero_based=True, horizon=horizon)


def _create(adapt: Callable[[Any], Any], creator: Original, *args: Any, **kwargs: Any) -> Any:
    return adapt(creator(*args, **kwargs))


def _build_worker(wrapped: Original, worker: Any, args: Args, kwargs: Kwargs) -> None:
    adapt = _adapting(kwargs.get("config") or kwargs.get("policy_config") or {}, is_new_stack=False)
    wrapped(**{**kwargs, "env_creator": functools.partial(_create, adapt, kwargs["env_creator"])})


def _make_env(wrapped: Original, runner: Any, args: Args, kwargs: Kwargs) -> None:
    """An EnvRunner registers its env with gymnasium. Later ones pass a gymnasium id straight on."""
    gymnasium, config = releases.env_library(), kwargs.get("config") or runner.config
    adapt = _adapting(config, is_new_stack=True)

    def register(register: Original, _: None, args: Args, kwargs: Kwargs) -> Any:
        if args and args[0].startswith("rllib-"):
            kwargs["entry_point"] = functools.partial(_create, adapt, kwargs["entry_point"])
        return register(*args, **kwargs)

    def make_vec(make_vec: Original, _: None, args: Args, kwargs: Kwargs) -> Any:
        if args and args[0] is config.env and kwargs["vectorization_mode"].value != "vector_entry_point":
            kwargs["wrappers"] = [*kwargs.get("wrappers", ()), adapt]
        return make_vec(*args, **kwargs)

    with intercept_shared(gymnasium, "register", register):
        if not hasattr(gymnasium, "make_vec"):
            wrapped(*args, **kwargs)
            return
        with intercept_shared(gymnasium, "make_vec", make_vec):
            wrapped(*args, **kwargs)


def _create_without_auto_wrap(wrapped: Original, _: None, args: Args, kwargs: Kwargs) -> Any:
    """RLlib's own wrapper breaks old envs. Its trial reset stays, since a seeded run depends on it."""
    env = wrapped(**{**kwargs, "auto_wrap_old_gym_envs": False})
    if kwargs["auto_wrap_old_gym_envs"]:
        env = choice.adapt(env)
        env.reset(seed=None, options={})
    return env


def _registry(library: Any) -> Any:
    registry = library.envs.registry
    return registry if isinstance(registry, dict) else registry.env_specs


def _make_by_spec(library_name: str, spec: Any, env_config: Dict[str, Any]) -> Any:
    library = importlib.import_module(library_name)
    _registry(library)[spec.id] = spec
    return library.make(spec.id, **env_config)


def _register_foreign_id(name: Any) -> None:
    """Make an id that only the other library knows, and only in this process, known to every worker."""
    from ray.tune.registry import ENV_CREATOR, _global_registry, register_env

    if not isinstance(name, str) or _global_registry.contains(ENV_CREATOR, name):
        return
    module, _, env_id = name.rpartition(":")
    if module:
        with contextlib.suppress(ImportError):  # Only the workers may have it.
            importlib.import_module(module)
    own = releases.env_library()
    [other] = set(spaces.LIBRARIES) - {own.__name__}
    if env_id not in list(_registry(own)) and importlib.util.find_spec(other):
        specs = _registry(importlib.import_module(other))
        if env_id in list(specs):
            register_env(name, functools.partial(_make_by_spec, other, specs[env_id]))


def _with_own_spaces(policy: Any) -> Any:
    """A `PolicySpec`, or the tuple or dict that stands for one, with spaces that this Ray understands."""
    library = releases.env_library()
    if isinstance(policy, (tuple, list)) and len(policy) == 4:
        return (
            policy[0],
            spaces.convert(policy[1], library),
            spaces.zero_based(policy[2], library),
            policy[3],
        )
    policy = copy.copy(policy)
    _convert_spaces(policy if isinstance(policy, dict) else getattr(policy, "__dict__", {}))
    return policy


def _convert_spaces(settings: Dict[str, Any]) -> None:
    for name, convert in (("observation_space", spaces.convert), ("action_space", spaces.zero_based)):
        if name in settings:
            settings[name] = convert(settings[name], releases.env_library())


def _build(wrapped: Original, algorithm: Any, args: Args, kwargs: Kwargs) -> None:
    config = copy.copy(kwargs["config"]) or {}
    settings = config if isinstance(config, dict) else vars(config)
    evaluation = settings.get("evaluation_config") or {}
    for name in (kwargs.get("env") or settings.get("env"), evaluation.get("env")):
        _register_foreign_id(name)
    _convert_spaces(settings)
    if isinstance(settings.get("multiagent"), dict):
        settings["multiagent"] = settings = dict(settings["multiagent"])
    if isinstance(settings.get("policies"), dict):
        settings["policies"] = {
            name: _with_own_spaces(policy) for name, policy in settings["policies"].items()
        }
    wrapped(*args, **{**kwargs, "config": config})
    if any(hasattr(actions, "original_space") for _, actions in releases.spaces(algorithm)):
        ledger_of(algorithm).remark(
            "start", "RLlib counts actions from 0, so they are shifted to the env's start."
        )
    horizon = releases.setting(algorithm.config, "ignored_horizon")
    if horizon and horizon > 0:
        ledger_of(algorithm).remark(
            "horizon", f"This Ray has no `horizon`: episodes are truncated at {horizon}."
        )


def _add_trial(wrapped: Original, trial: Any, args: Args, kwargs: Kwargs) -> None:
    """A trial's process has not run the imports that registered the id."""
    wrapped(*args, **kwargs)
    if isinstance(trial.config, dict):
        _register_foreign_id(trial.config.get("env"))


def _space_to_dict(wrapped: Original, _: None, args: Args, kwargs: Kwargs) -> Any:
    """RLlib saves a `MultiDiscrete` without its start, but loads one with it."""
    saved, space = wrapped(*args, **kwargs), kwargs["space"]
    if spaces.kind_of(space) == "MultiDiscrete" and hasattr(space, "start") and space.start.any():
        saved["start"] = space.start.tolist()
    return saved


def _flatten_dict(wrapped: Original, preprocessor: Any, args: Args, kwargs: Kwargs) -> Any:
    """RLlib pairs sorted values with unsorted spaces. If the shapes agree, saved weights rely on it."""
    parts = preprocessor._obs_space.spaces
    if any(parts[own].shape != parts[key].shape for own, key in zip(parts, sorted(parts)) if own != key):
        kwargs["observation"] = OrderedDict((key, kwargs["observation"][key]) for key in parts)
    return wrapped(**kwargs)


_SINGLE_AGENT = "ray.rllib.env.single_agent_env_runner:SingleAgentEnvRunner"
_MULTI_AGENT = "ray.rllib.env.multi_agent_env_runner:MultiAgentEnvRunner"
_AUTO_WRAP = ("auto_wrap_old_gym_envs",)

SHIM = Shim(
    name="env_api",
    summary="Adapts gym, gymnasium, PettingZoo and old multi-agent envs to the installed Ray.",
    corrects=True,
    targets=(
        Target("ray.rllib.algorithms.algorithm:Algorithm.__init__", _build, ("config",)),
        Target("ray.tune.experiment.trial:Trial.__init__", _add_trial),
        Target("ray.rllib.evaluation.rollout_worker:RolloutWorker.__init__", _build_worker, ("env_creator",)),
        Target(
            "ray.rllib.env.utils:_gym_env_creator", _create_without_auto_wrap, _AUTO_WRAP, (2, 3), (2, 20)
        ),
        Target(f"{_SINGLE_AGENT}.__init__", _make_env, ("config",), (2, 9), (2, 10)),
        Target(f"{_SINGLE_AGENT}._make_env", _make_env, since=(2, 10), before=(2, 12)),
        Target(f"{_MULTI_AGENT}._make_env", _make_env, since=(2, 10), before=(2, 12)),
        Target(f"{_SINGLE_AGENT}.make_env", _make_env, since=(2, 12)),
        Target(f"{_MULTI_AGENT}.make_env", _make_env, since=(2, 12)),
        Target(
            "ray.rllib.models.preprocessors:DictFlatteningPreprocessor.write",
            _flatten_dict,
            ("observation",),
            unless="isinstance(observation, OrderedDict)",
        ),
        Target("ray.rllib.utils.serialization:gym_space_to_dict", _space_to_dict, ("space",)),
    ),
)
