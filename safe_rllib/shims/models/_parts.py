"""Walks a model's attributes to find its layers, weights and tensors, wherever they are held."""

import collections
import itertools
import types
from typing import Any, Callable, Dict, Iterable, Iterator, List, Mapping, NamedTuple, Optional, Tuple

from safe_rllib.shims.models._passes import is_users, packages_of

_MOST_OBJECTS, _MOST_ITEMS = 100_000, 1_000
_SEQUENCES = (list, tuple, set, frozenset, collections.deque)
_OPAQUE = (str, bytes, int, float, type(None), type, types.ModuleType, types.FunctionType, types.MethodType)
_FRAMEWORKS = {"ray", "gym", "gymnasium", "torch", "tensorflow", "numpy"}
_TORCH_REGISTRIES = ("_modules", "_parameters")  # They stand for attributes.


class Part(NamedTuple):
    value: Any
    owner: str  # The id of the policy or module.
    path: Tuple[str, ...] = ()
    layer: Optional[int] = None  # If it lies within a library's layer, the length of that layer's path.
    is_rllibs: bool = False  # It lies within one of RLlib's own layers.

    @property
    def name(self) -> str:
        """What lies within a library's layer goes by that layer's name."""
        return "self" + "".join(self.path[: self.layer])


def walk(models: Mapping[str, Any], is_layer: Callable[[Any], bool]) -> List[Part]:
    """All that can be reached from `models`, by policy id. Each object comes once, by its shortest path."""
    parts = [Part(model, owner) for owner, model in models.items()]
    seen = {id(model) for model in models.values()}
    for value, owner, path, layer, is_rllibs in itertools.islice(parts, _MOST_OBJECTS):  # It grows as we go.
        if is_users(type(value)):
            layer, is_rllibs = None, False
        elif path and is_layer(value):
            layer, is_rllibs = layer or len(path), is_rllibs or type(value).__module__.startswith("ray.")
        for step, child in itertools.islice(_children(value, is_layer), _MOST_ITEMS):
            if not isinstance(child, _OPAQUE) and id(child) not in seen:
                seen.add(id(child))
                parts.append(Part(child, owner, (*path, step), layer, is_rllibs))
    return parts


def has_users_layer(parts: Iterable[Part], is_layer: Callable[[Any], bool]) -> bool:
    return any(is_layer(part.value) and is_users(type(part.value)) for part in parts)


def _children(value: Any, is_layer: Callable[[Any], bool]) -> Iterator[Tuple[str, Any]]:
    if isinstance(value, dict):
        yield from ((f"[{key!r}]", item) for key, item in list(value.items()))
    elif isinstance(value, _SEQUENCES):
        yield from (
            (f"[{index}]", item) for index, item in enumerate(list(itertools.islice(value, _MOST_ITEMS)))
        )
    elif is_layer(value) or _is_plain(value):
        attributes: Dict[str, Any] = dict(getattr(value, "__dict__", {}))
        for registry in _TORCH_REGISTRIES if is_layer(value) else ():
            attributes.update(attributes.pop(registry, {}).items())
        for name in sorted(attributes, key=lambda name: name.startswith("_")):
            yield f"[{name}]" if name.isdigit() else f".{name}", attributes[name]


def _is_plain(value: Any) -> bool:
    """An object that only the user's code knows of. A custom policy, env or optimizer is not."""
    if isinstance(value, types.SimpleNamespace):
        return True
    return is_users(type(value)) and not packages_of(type(value)) & _FRAMEWORKS
