"""Lets a config be written with the methods, keywords, attributes and dict keys of any release.

Symptom: "`rollouts` has been deprecated", "unexpected keyword argument 'sgd_minibatch_size'", "no attribute
'env_runners'", or no error at all: `num_sgd_iter` in a dict is ignored.
Cause: Ray has renamed most settings at least once.
Upstream: https://github.com/ray-project/ray/blob/master/rllib/algorithms/algorithm_config.py
"""

import contextlib
import copy
import functools
import importlib
import re
from collections import defaultdict
from typing import Any, DefaultDict, Dict, Tuple

from safe_rllib.core import callers, releases
from safe_rllib.core.errors import ConfigError
from safe_rllib.core.ledger import options_of
from safe_rllib.core.patcher import Args, Kwargs, Original, replace, wrap
from safe_rllib.core.shim import Shim, Target
from safe_rllib.shims.api import _renames, _spelling, _stacks
from safe_rllib.shims.api._spelling import Name, say_once, this_ray

_NAME = "config_names"
_METHODS = (
    *_renames.SAMPLING_METHODS,
    *_renames.ADDED_METHODS,
    *("debugging", "environment", "evaluation", "experimental", "multi_agent", "reporting", "resources"),
    "training",
)
# These take keywords before they pass the rest on to the base class.
_ALGORITHMS = ("ppo", "impala", "appo", "dqn", "sac")


def _is_stock(config: Any) -> bool:
    return callers.is_ray() or _NAME in options_of(config).disable


def _call(method: str, wrapped: Original, config: Any, args: Args, kwargs: Kwargs) -> Any:
    if _is_stock(config):
        return wrapped(*args, **kwargs)
    if method == "environment" and args:  # Ray 2.0 takes the env only as a keyword.
        kwargs, args = {"env": args[0], **kwargs}, args[1:]
    calls: DefaultDict[str, Kwargs] = defaultdict(dict)
    for name, (keyword, value) in _resolve(config, method, kwargs).items():
        calls[name.method][name.keyword] = value
        if (name.method, name.keyword) != (method, keyword):
            say_once(
                f"On {this_ray()}, {method}({keyword}=...) is {name.method}({name.keyword}=...). "
                "It has been translated."
            )
    for own, keywords in calls.items() or [(method, {})] * bool(args):
        # The class's own method: an instance may have an attribute of the same name.
        function = wrapped if own == method else functools.partial(getattr(type(config), own), config)
        try:
            function(*args, **keywords)
        except TypeError as error:
            unknown = re.search(r"unexpected keyword argument '(\w+)'", str(error))
            if unknown is None or unknown[1] not in keywords:
                raise
            raise _unknown(config, f"{method}({unknown[1]}=...)", unknown[1]) from error
    return config


def _resolve(config: Any, method: str, kwargs: Kwargs) -> Dict[Name, Tuple[str, Any]]:
    """Each setting under this release's name, with the keyword that it came under and its value."""
    switches = {keyword: value for keyword, value in kwargs.items() if _spelling.is_switch(keyword)}
    resolved = {name: (next(iter(switches)), on) for name, on in _spelling.switched(switches).items()}
    if switches:
        _stacks.note_choice(config)
        resolved.update(
            {name: (name.keyword, on) for name, (_, on) in resolved.items() if name.keyword in kwargs}
        )
    for keyword, value in kwargs.items():
        name = _spelling.names().get(keyword)
        if keyword in switches or type(value).__name__ == "_NotProvided":
            continue
        if name is None or name.attribute not in vars(config):
            name = Name(_spelling.own_method(method), keyword, keyword)
        if _spelling.is_kept(keyword) and not (keyword in vars(config) and method == "training"):
            setattr(config, keyword, value)
        elif not _spelling.is_dropped(keyword, value):
            _spelling.agree((keyword, value), resolved.setdefault(name, (keyword, value)))
    return resolved


def _absent(config: Any) -> None:
    """Stands for a method that this release lacks. It takes no keywords, so one that is left is an error."""


def _unknown(config: Any, what: str, name: str) -> ConfigError:
    nearest = _spelling.nearest(name, vars(type(config)()), cutoff=0.7)
    hint = (
        f"Did you mean `{nearest}`?" if nearest and nearest != name else "Remove it, or change the release."
    )
    return ConfigError(f"On {this_ray()}, {type(config).__name__} has no setting {what}. {hint}")


def _build(wrapped: Original, config: Any, args: Args, kwargs: Kwargs) -> Any:
    return getattr(config, releases.current(_renames.BUILD_METHOD))(*args, **kwargs)


def _overrides(wrapped: Original, config_class: Any, args: Args, kwargs: Kwargs) -> Any:
    return wrapped(**_spelling.translate(kwargs, vars(config_class())))


class _Alias:
    """Another release's name for an attribute. RLlib's own code sees what it would see without it."""

    def __init__(self, name: str, own: str, shadowed: Any) -> None:
        self._name, self._own, self._shadowed = name, own, shadowed

    def __get__(self, config: Any, owner: Any = None) -> Any:
        if config is None:
            return self
        if self._applies(config):
            return getattr(config, self._own)
        if self._shadowed is not None:
            return self._shadowed.__get__(config, owner)
        if self._name not in vars(config):
            raise AttributeError(f"{type(config).__name__!r} object has no attribute {self._name!r}")
        return vars(config)[self._name]

    def __set__(self, config: Any, value: Any) -> None:
        if self._applies(config) and not _spelling.is_stub(value):
            say_once(f"{this_ray()} calls `{self._name}` `{self._own}`. It has been translated.")
            vars(config)[self._own] = value
        elif self._shadowed is not None:
            self._shadowed.__set__(config, value)
        else:
            vars(config)[self._name] = value

    def _applies(self, config: Any) -> bool:
        return self._own in vars(config) and not _is_stock(config)


def _add_names(patches: contextlib.ExitStack) -> None:
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

    methods = [(AlgorithmConfig, method) for method in _METHODS]
    for name in _ALGORITHMS:
        parts = vars(importlib.import_module(f"ray.rllib.algorithms.{name}.{name}"))
        methods.append((next(parts[key] for key in parts if key.lower() == f"{name}config"), "training"))
    for owner, method in methods:
        patches.callback(wrap(owner, method, functools.partial(_call, method), _absent))
    for method in set(_renames.BUILD_METHOD.values()) - {*vars(AlgorithmConfig)}:
        patches.callback(wrap(AlgorithmConfig, method, _build, _absent))
    patches.callback(wrap(AlgorithmConfig, "overrides", _overrides, classmethod(lambda _, **given: given)))
    for other, own in _spelling.names().items():
        if other != own.attribute and not own.attribute.startswith("_"):
            alias = _Alias(other, own.attribute, vars(AlgorithmConfig).get(other))
            patches.callback(replace(AlgorithmConfig, other, alias))


def _update_from_dict(wrapped: Original, config: Any, args: Args, kwargs: Kwargs) -> Any:
    given = kwargs["config_dict"]
    if not isinstance(given, dict):
        return wrapped(given)
    if any(map(_spelling.is_switch, given)) and "extra_python_environs_for_driver" not in given:
        _stacks.note_choice(config)
    return wrapped(_spelling.translate(given, vars(config)))


def _build_algorithm(wrapped: Original, algorithm: Any, args: Args, kwargs: Kwargs) -> None:
    """Covers dicts before Ray 2.2, and attributes that were set before `safe_config()`."""
    config, defaults = copy.copy(kwargs["config"]) or {}, algorithm.get_default_config()
    if isinstance(defaults, dict):
        config = _spelling.translate(config if isinstance(config, dict) else config.to_dict(), defaults)
    elif not isinstance(config, dict) and not callers.is_inside("from_checkpoint"):
        translated = _spelling.translate(vars(config), vars(defaults))
        stubs = {name: value for name, value in vars(defaults).items() if _spelling.is_stub(value)}
        object.__setattr__(config, "__dict__", {**stubs, **translated})
    wrapped(*args, **{**kwargs, "config": config})


def _request_resources(wrapped: Original, algorithm_class: Any, args: Args, kwargs: Kwargs) -> Any:
    return wrapped(_spelling.translate(kwargs["config"], algorithm_class.get_default_config()))


def _validate(wrapped: Original, config: Any, args: Args, kwargs: Kwargs) -> Any:
    """RLlib stores any key that it does not know. Scripts keep values of their own there, and typos."""
    if not (config.in_evaluation or callers.is_inside("from_checkpoint")):
        known = vars(type(config)())
        for name in vars(config).keys() - {*known, *_renames.KEPT, "class", "worker_index"}:
            nearest = _spelling.nearest(name, known)
            if name.startswith("_") or _spelling.is_dropped(name, vars(config)[name]):
                continue
            if nearest:
                raise _unknown(config, f"`{name}`", name)
            say_once(f"{this_ray()} has no setting `{name}`. Only your own code can read it.")
    return wrapped(*args, **kwargs)


_ALGORITHM = "ray.rllib.algorithms.algorithm:Algorithm"
_CONFIG = "ray.rllib.algorithms.algorithm_config:AlgorithmConfig"
_IMPALA = "ray.rllib.algorithms.impala.impala:Impala"

SHIM = Shim(
    name=_NAME,
    summary="Translates the config methods, keywords, attributes and dict keys of other releases.",
    corrects=True,
    additions=_add_names,
    targets=(
        Target(f"{_ALGORITHM}.__init__", _build_algorithm, ("config",)),
        Target(f"{_ALGORITHM}.default_resource_request", _request_resources, ("config",), before=(2, 2)),
        Target(f"{_IMPALA}.default_resource_request", _request_resources, ("config",), before=(2, 2)),
        Target(f"{_CONFIG}.update_from_dict", _update_from_dict, ("config_dict",), since=(2, 2)),
        Target(f"{_CONFIG}.validate", _validate, since=(2, 2)),
    ),
)
