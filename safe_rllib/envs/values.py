"""Finds NaN and infinity in observations, rewards and actions, and tells a meant infinity from a fault."""

import copy
import math
from collections.abc import Mapping
from typing import Any, List, Optional, Set, Tuple

import numpy as np
import tree

Path = Tuple[Any, ...]
Field = Tuple[Path, Any]

_FLOATS, _INTEGERS, _NESTS = (float, np.floating), (int, np.integer), (dict, list, tuple, Mapping)
_STEPS_TO_PROBE_FOR_REUSE = 20
_SMALL = 32  # Up to this many numbers, Python adds them faster than numpy can be called.


def non_finite_fields(value: Any) -> Tuple[Field, ...]:
    """The leaves of a nested value that hold NaN or infinity. Integers are not scanned."""
    if isinstance(value, np.ndarray):
        if value.dtype.kind != "f":
            return ()
        # These are the quickest passes over an array. The exact test runs only if they overflow.
        total = sum(value.ravel().tolist()) if value.size <= _SMALL else np.vdot(value, value)
        return () if math.isfinite(total) or np.isfinite(value).all() else (((), value),)
    if isinstance(value, _FLOATS):
        return () if math.isfinite(value) else (((), np.asarray(value)),)
    found: Tuple[Field, ...] = ()
    if isinstance(value, _INTEGERS) or not isinstance(value, _NESTS):
        return found
    for key, child in enumerate(value) if isinstance(value, (list, tuple)) else value.items():
        for path, array in non_finite_fields(child):
            found += (((key, *path), array),)
    return found


def rows(batch: Any) -> Any:
    """The rows of a vector env's observations, nested or not."""
    if isinstance(batch, np.ndarray):
        return batch
    return [tree.unflatten_as(batch, row) for row in zip(*tree.flatten(batch))]


def describe(kind: str, field: Field) -> str:
    """For example "observation['lidar'][17] is nan"."""
    path, array = field
    bad = np.isnan(array) if np.isnan(array).any() else np.isinf(array)
    index = tuple(int(i) for i in np.argwhere(bad)[0]) if array.ndim else ()
    return f"{kind}{''.join(f'[{key!r}]' for key in (*path, *index))} is {array[index]}"


def zeroed(value: Any) -> Any:
    """`value` with NaN and infinity replaced by zero."""

    def mend(leaf: Any) -> Any:
        return (
            np.where(np.isfinite(leaf), leaf, 0).astype(np.asarray(leaf).dtype)
            if non_finite_fields(leaf)
            else leaf
        )

    return tree.map_structure(mend, value)


def number(reward: Any) -> float:
    if isinstance(reward, (float, int, np.number)):
        return float(reward)
    return 0.0 if reward is None else float(np.sum(reward))


class Keeper:
    """Copies observations only if the env writes each into the same buffer, as its first steps show."""

    def __init__(self) -> None:
        self._probes_left, self._must_copy = _STEPS_TO_PROBE_FOR_REUSE, False

    def keep(self, observations: Any, previous: Any) -> Any:
        if self._probes_left and previous is not None:
            self._probes_left -= 1
            pairs = zip(_arrays(observations), _arrays(previous))
            self._must_copy = self._must_copy or any(np.may_share_memory(*pair) for pair in pairs)
        return copy.deepcopy(observations) if self._must_copy else observations


def _arrays(observations: Any) -> List[Any]:
    # The keys of a dict by agent may be of several types, which `tree` cannot sort.
    parts = list(observations.values()) if isinstance(observations, dict) else observations
    return [leaf for leaf in tree.flatten(parts) if isinstance(leaf, np.ndarray)]


class Observations:
    """Judges one worker's observations. NaN is always a fault, but an infinity may be meant."""

    def __init__(self) -> None:
        self._infinite_by_design: Set[Path] = set()

    def first_fault(self, observation: Any, is_very_first: bool) -> Optional[Field]:
        for path, array in non_finite_fields(observation):
            if np.isnan(array).any():
                return path, array
            if path not in self._infinite_by_design:
                if not (is_very_first or _is_mask(path, array)):
                    return path, array
                self._infinite_by_design.add(path)
        return None


def _is_mask(path: Path, array: Any) -> bool:
    is_additive = bool(np.isin(array, (0, -np.inf)).all() and (array == 0).any())
    return is_additive or any("mask" in str(key).lower() for key in path)
