"""Finds NaN and infinity in observations, rewards and actions, and tells a meant infinity from a fault."""

import math
from typing import Any, Mapping, Optional, Sequence, Set, Tuple

import numpy as np
import tree

Path = Tuple[Any, ...]
Field = Tuple[Path, Any]


def non_finite_fields(value: Any, path: Path = ()) -> Sequence[Field]:
    """The leaves of a nested value that hold NaN or infinity. Integers are not scanned."""
    if isinstance(value, np.ndarray):
        # A dot product is the quickest pass over an array. The exact test runs only if that overflows.
        if value.dtype.kind != "f" or math.isfinite(np.vdot(value, value)) or np.isfinite(value).all():
            return ()
        return ((path, value),)
    if isinstance(value, (float, np.floating)):
        return () if math.isfinite(value) else ((path, np.asarray(value)),)
    if isinstance(value, (int, np.integer)):
        return ()
    if isinstance(value, (dict, list, tuple, Mapping)):
        children = enumerate(value) if isinstance(value, (list, tuple)) else value.items()
        return [field for key, child in children for field in non_finite_fields(child, (*path, key))]
    return ()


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
