"""Walks a model's attributes to find its layers, weights and tensors, wherever they are held."""

import collections
import itertools
import types
from typing import Any, Callable, Deque, Dict, Iterable, Iterator, List, Mapping, NamedTuple, Tuple

from safe_rllib.shims.models._passes import is_users

_MOST_OBJECTS, _MOST_ITEMS = 100_000, 1_000
_SEQUENCES = (list, tuple, set, frozenset, collections.deque)
_OPAQUE = (str, bytes, int, float, type(None), type, types.ModuleType, types.FunctionType, types.MethodType)
_TORCH_REGISTRIES = ("_modules", "_parameters")  # They stand for attributes.


class Part(NamedTuple):
    value: Any
    owner: str  # The id of the policy or module.
    path: Tuple[str, ...]  # It ends at the first of a library's layers: what lies within is not the user's.

    @property
    def name(self) -> str:
        return "self" + "".join(self.path)


def walk(models: Mapping[str, Any], is_layer: Callable[[Any], bool]) -> List[Part]:
    """All that can be reached from `models`, by policy id. Each object comes once, by its shortest path."""
    queue: Deque[Tuple[Part, Tuple[str, ...], bool]] = collections.deque(
        (Part(model, owner, ()), (), False) for owner, model in models.items()
    )
    seen = {id(model) for model in models.values()}
    parts: List[Part] = []
    while queue and len(parts) < _MOST_OBJECTS:
        part, full_path, is_within_layer = queue.popleft()
        parts.append(part)
        if is_users(type(part.value)):
            is_within_layer = False
        elif full_path and is_layer(part.value):
            is_within_layer = True
        for step, child in itertools.islice(_children(part.value, is_layer), _MOST_ITEMS):
            if not isinstance(child, _OPAQUE) and id(child) not in seen:
                seen.add(id(child))
                path = (*full_path, step)
                queue.append(
                    (Part(child, part.owner, part.path if is_within_layer else path), path, is_within_layer)
                )
    return parts


def has_users_layer(parts: Iterable[Part], is_layer: Callable[[Any], bool]) -> bool:
    return any(is_layer(part.value) and is_users(type(part.value)) for part in parts)


def _children(value: Any, is_layer: Callable[[Any], bool]) -> Iterator[Tuple[str, Any]]:
    if isinstance(value, dict):
        yield from ((f"[{key!r}]", item) for key, item in list(dict.items(value)))
    elif isinstance(value, _SEQUENCES):
        yield from (
            (f"[{index}]", item) for index, item in enumerate(list(itertools.islice(value, _MOST_ITEMS)))
        )
    elif is_layer(value) or _is_plain(value):
        attributes: Dict[str, Any] = dict(getattr(value, "__dict__", {}))
        for registry in _TORCH_REGISTRIES if is_layer(value) else ():
            attributes.update(attributes.pop(registry, {}))
        for name in sorted(attributes, key=lambda name: name.startswith("_")):
            yield f"[{name}]" if name.isdigit() else f".{name}", attributes[name]


def _is_plain(value: Any) -> bool:
    """An object that only the user's code knows of. A custom policy, env or optimizer is not."""
    if isinstance(value, types.SimpleNamespace):
        return True
    packages = {base.__module__.partition(".")[0] for base in type(value).__mro__}
    return is_users(type(value)) and not packages & {
        "ray",
        "gym",
        "gymnasium",
        "torch",
        "tensorflow",
        "numpy",
    }
