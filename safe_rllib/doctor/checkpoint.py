"""Examines a checkpoint for missing parts, and for weights or optimizer state that are not finite."""

import posixpath
from typing import Any, Iterator

import numpy as np

from safe_rllib.doctor.report import Problem, Report
from safe_rllib.shims.state import _damage
from safe_rllib.shims.state._folder import STAGE, Folder

_WEIGHT_FILES = ("module_state.p", "policy_state.pkl", "checkpoint-")
_LEARNER_FILE = "learner/state.pkl"
_MOST_ARRAYS_LISTED = 20
_GO_BACK = "Use an earlier checkpoint."


def examine(folder: Folder) -> Report:
    sizes = folder.sizes()
    facts = {
        "checkpoint": {"folder": folder.path, "files": str(len(sizes)), "bytes": str(sum(sizes.values()))}
    }
    if (folder / STAGE).manifest():
        remedy = "The next restore or save with safe_rllib finishes that. Do not load it without."
        return Report(facts, [Problem("A complete save was stopped while its files were moved.", remedy)])
    problems = [Problem(f"{fault}.", _GO_BACK) for fault in _damage.find(folder)]
    if not problems:
        found = [f"{name}: {path}" for name in sorted(sizes) for path in _non_finite_in(folder, name)]
        problems = [Problem(f"{where} is not finite.", _GO_BACK) for where in found[:_MOST_ARRAYS_LISTED]]
        facts["checkpoint"]["non-finite arrays"] = str(len(found))
    return Report(facts, problems)


def _non_finite_in(folder: Folder, name: str) -> Iterator[str]:
    from ray import cloudpickle

    base = posixpath.basename(name)
    if not (base.startswith(_WEIGHT_FILES) or name.endswith(_LEARNER_FILE)) or base.endswith("_metadata"):
        return
    with folder.read(name) as file:
        is_torch_archive = file.read(2) == b"PK"
    if is_torch_archive:
        import torch

        state = torch.load((folder / name).path, map_location="cpu")
    else:
        state = folder.unpickle(name)
    if base.startswith("checkpoint-"):  # Ray 2.0 pickles the worker's state twice.
        state = cloudpickle.loads(state["worker"])["state"]
    yield from _non_finite(state, "")


def _non_finite(value: Any, path: str) -> Iterator[str]:
    if isinstance(value, (dict, list, tuple)):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            if key not in ("policy_spec", "connector_configs", "metrics_logger"):  # These may hold infinity.
                yield from _non_finite(part, f"{path}/{key}" if path else str(key))
    elif hasattr(value, "shape"):
        array = np.asarray(value)
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            yield path
