"""Converts spaces between gym and gymnasium, and values so that they fit a space."""

import inspect
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, Callable, Dict, Optional

import numpy as np

from safe_rllib.core.errors import EnvError

LIBRARIES = ("gym", "gymnasium")

# For each kind of space, the attributes that are its constructor's parameters.
_PARAMETERS = {
    "Box": ("low", "high", "shape", "dtype"),
    "Discrete": ("n", "start", "dtype"),
    "MultiDiscrete": ("nvec", "start", "dtype"),
    "MultiBinary": ("n",),
    "Text": ("max_length", "min_length", "charset"),
    "Dict": ("spaces",),
    "Tuple": ("spaces",),
    "OneOf": ("spaces",),
    "Sequence": ("space", "stack"),
    "Graph": ("node_space", "edge_space"),
}
_ATTRIBUTES = {"charset": "character_list", "space": "feature_space"}


def kind_of(space: Any) -> Optional[str]:
    """The name of the library's class that `space` is an instance of, such as "Box"."""
    names = (kind.__name__ for kind in type(space).__mro__ if library_of(kind) in LIBRARIES)
    return next(names, None)


def library_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def convert(space: Any, library: Any) -> Any:
    """The equal of `space` in `library`, which is gym or gymnasium. One that needs no change is returned.

    Dicts and lists of spaces are converted too.
    """
    if isinstance(space, (dict, list, tuple)):
        return _map_children(lambda child: convert(child, library), space)
    if kind_of(space) is None:
        return space
    if hasattr(space, "child_space"):  # RLlib's `Repeated`.
        child = convert(space.child_space, library)
        return space if child is space.child_space else type(space)(child, space.max_len)
    given = _parameters(space)
    converted = {name: convert(value, library) for name, value in given.items()}
    if isinstance(space, library.Space) and all(converted[name] is given[name] for name in given):
        return space
    return _build(space, converted, library)


def zero_based(space: Any, library: Any) -> Any:
    """An action space in which each discrete part starts at 0. If it had to change, `space` is kept in it."""
    if not _has_start(space):
        return convert(space, library)
    parameters = _parameters(space)
    parameters.pop("start", None)
    if "spaces" in parameters:
        parameters["spaces"] = _map_children(lambda child: zero_based(child, library), space.spaces)
    shifted = _build(space, parameters, library)
    shifted.original_space = space  # RLlib saves this attribute with a policy.
    return shifted


def shift_back(action: Any, space: Any) -> Any:
    """Turn an action in a space that `zero_based` has made into one in the env's own space."""
    original = getattr(space, "original_space", None)
    return action if original is None else _add_start(action, original)


def fitted(observation: Any, space: Any) -> Any:
    """`observation` with the dtypes of `space`, and with no key that it lacks. The same object if it fits."""
    kind = kind_of(space)
    if kind == "Dict" and isinstance(observation, Mapping):
        parts = {
            key: fitted(observation[key], child) for key, child in space.spaces.items() if key in observation
        }
        is_same = len(parts) == len(observation) and all(parts[key] is observation[key] for key in parts)
        if list(parts) != sorted(parts, key=str):  # RLlib sorts a plain dict, whatever the space's order.
            return OrderedDict(parts)
        return observation if is_same else parts
    if kind == "Tuple" and len(observation) == len(space.spaces):
        items = tuple(map(fitted, observation, space.spaces))
        is_same = isinstance(observation, tuple) and all(a is b for a, b in zip(items, observation))
        return observation if is_same else items
    if (
        kind not in ("Box", "MultiDiscrete", "MultiBinary")
        or getattr(observation, "dtype", "") == space.dtype
    ):
        return observation
    cast = np.asarray(observation).astype(space.dtype)
    return cast if cast.dtype.kind == "f" or np.array_equal(cast, observation) else observation


def _parameters(space: Any) -> Dict[str, Any]:
    attributes = {name: _ATTRIBUTES.get(name, name) for name in _PARAMETERS.get(kind_of(space) or "", ())}
    return {name: getattr(space, own) for name, own in attributes.items() if hasattr(space, own)}


def _build(space: Any, parameters: Dict[str, Any], library: Any) -> Any:
    kind = kind_of(space) or ""
    if kind not in _PARAMETERS or not hasattr(library.spaces, kind):
        raise EnvError(
            f"The space {space!r} has no equal in {library.__name__} {library.__version__}, which this Ray "
            f"uses. Build it from the classes in {library.__name__}.spaces."
        )
    constructor = getattr(library.spaces, kind)
    accepted = inspect.signature(constructor.__init__).parameters
    if "start" not in accepted and np.any(parameters.get("start", 0)):
        raise EnvError(
            f"A {kind} of {library.__name__} {library.__version__} cannot have a start, as {space!r} does. "
            "Let it start at 0."
        )
    if kind == "Dict":  # Given a dict, it would sort the keys.
        parameters["spaces"] = list(parameters["spaces"].items())
    if kind == "Text" and "charset" in parameters:
        parameters["charset"] = "".join(parameters["charset"])
    return constructor(**{name: value for name, value in parameters.items() if name in accepted})


def _map_children(function: Callable[[Any], Any], children: Any) -> Any:
    """Returns `children` itself if `function` changes none of them."""
    keys = list(children) if isinstance(children, dict) else range(len(children))
    mapped = [function(children[key]) for key in keys]
    if all(new is children[key] for key, new in zip(keys, mapped)):
        return children
    return dict(zip(keys, mapped)) if isinstance(children, dict) else type(children)(mapped)


def _has_start(space: Any) -> bool:
    kind = kind_of(space)
    if kind in ("Dict", "Tuple"):
        return any(map(_has_start, space.spaces.values() if kind == "Dict" else space.spaces))
    return kind in ("Discrete", "MultiDiscrete") and bool(np.any(getattr(space, "start", 0)))


def _add_start(action: Any, space: Any) -> Any:
    if isinstance(action, dict):
        return {key: _add_start(part, space[key]) for key, part in action.items()}
    if isinstance(getattr(space, "spaces", None), (tuple, list)):
        return tuple(map(_add_start, action, space.spaces))
    return action + space.start if hasattr(space, "start") else action
