"""Resolves the import paths of other releases, where a name has only moved.

Symptom: "No module named 'ray.rllib.agents'", or "cannot import name 'PPOTrainer'".
Cause: Ray has moved and renamed its modules and classes.
Upstream: https://github.com/ray-project/ray/tree/master/rllib/algorithms

Only what this release lacks is supplied.
"""

import contextlib
import functools
import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Callable, Iterator, Optional

from safe_rllib.core import releases
from safe_rllib.core.errors import RemovedError
from safe_rllib.core.patcher import replace
from safe_rllib.core.shim import Shim
from safe_rllib.shims.api._moves import AGENTS, ALGORITHMS, CONSTANTS, DEAD_MODULES, MOVES, REMOVED, STUBS
from safe_rllib.shims.api._spelling import this_ray

_LISTED = [path for paths in MOVES for path in paths] + list(CONSTANTS)
_MODULES = {path.rpartition(".")[0] for path in _LISTED}


def _real_module(name: str) -> Optional[ModuleType]:
    with contextlib.suppress(ImportError):
        module = importlib.import_module(name)
        return None if isinstance(module.__loader__, _Finder) else module
    return None


def _real(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(_real_module(module), "__dict__", {}).get(name)


def _todays_modules(old: str) -> Iterator[str]:
    """Where the names in a module of `ray.rllib.agents` may be now."""
    yield ALGORITHMS + old[len(AGENTS) :]
    yield f"{ALGORITHMS}.{old.rpartition('.')[2]}"  # APPO was a part of PPO's package.
    if old == f"{AGENTS}.ppo":
        yield f"{ALGORITHMS}.appo"


def _resolve(module: str, otherwise: Optional[Callable[[str], Any]], name: str) -> Any:
    path = f"{module}.{name}"
    if path in CONSTANTS:
        return CONSTANTS[path]
    if name == "DEFAULT_CONFIG":
        return _default_config(module)
    candidates = [other for paths in MOVES if path in paths for other in paths]
    homes = list(_todays_modules(module)) if module.startswith(AGENTS) and not name.startswith("__") else []
    plain = name[: -len("Trainer")] if name.endswith("Trainer") else name
    candidates += [f"{home}.{plain}" for home in homes]
    for found in map(_real, candidates):
        if found is not None and not isinstance(found, ModuleType):
            return found
    if otherwise is None:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return otherwise(name)


def _default_config(module: str) -> Any:
    name = module.rpartition(".")[2]
    parts = vars(importlib.import_module(f"{ALGORITHMS}.{name}"))
    config_class = next(parts[key] for key in parts if key.lower() == f"{name}config")
    return {"multiagent": {}, **config_class().to_dict()}


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Comes last, so Python asks it only for modules that do not exist."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Optional[ModuleSpec]:
        package, _, last = name.rpartition(".")
        if package in (AGENTS, ALGORITHMS) and releases.installed() > REMOVED.get(last, releases.installed()):
            raise RemovedError(
                f"{this_ray()} no longer has {last}. The last release with it is "
                f"{releases.spell(REMOVED[last])}: install that, or move to PPO, APPO, DQN or SAC."
            )
        is_listed = any(f"{module}.".startswith(f"{name}.") for module in _MODULES)
        if is_listed or (name.startswith(AGENTS) and any(map(_real_module, list(_todays_modules(name))[:2]))):
            return importlib.util.spec_from_loader(name, self, is_package=True)
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = functools.partial(_resolve, module.__name__, None)

    def forget(self) -> None:
        sys.meta_path.remove(self)
        for name, module in list(sys.modules.items()):
            if name.startswith("ray.") and getattr(module, "__dict__", {}).get("__loader__") is self:
                parent, _, child = name.rpartition(".")
                del sys.modules[name]
                getattr(sys.modules.get(parent), "__dict__", {}).pop(child, None)


class _DeadFinder(_Finder):
    """Comes first, to stand in for modules that exist only to raise."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Optional[ModuleSpec]:
        package, _, last = name.rpartition(".")
        return (
            super().find_spec(name) if package == AGENTS and last in releases.current(DEAD_MODULES) else None
        )


def _add_names(patches: contextlib.ExitStack) -> None:
    for name in sorted(_MODULES):
        module = None if name.startswith(AGENTS) else _real_module(name)
        if module is not None:
            fallback = functools.partial(_resolve, name, vars(module).get("__getattr__"))
            patches.callback(replace(module, "__getattr__", fallback))
            if "DEFAULT_CONFIG" in vars(module) and releases.current(DEAD_MODULES):  # There, it raises too.
                patches.callback(replace(module, "DEFAULT_CONFIG", _default_config(name)))
    for path, successor in releases.current(STUBS).items():
        owner, _, name = path.rpartition(".")
        patches.callback(replace(importlib.import_module(owner), name, _real(successor)))
    for place, finder in ((len(sys.meta_path), _Finder()), (0, _DeadFinder())):
        sys.meta_path.insert(place, finder)
        patches.callback(finder.forget)


SHIM = Shim(
    name="imports",
    summary="Resolves import paths that have only moved, and says when an algorithm was removed.",
    targets=(),
    additions=_add_names,
)
