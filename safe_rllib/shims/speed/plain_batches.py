"""Sees at a glance that a batch has nothing to decompress, which pays for the guards of DQN and SAC.

Symptom: none. The batch is the same.
Cause: to find compressed observations, RLlib walks every column and builds a second batch, which it drops.
A replay buffer can do that for each row that it draws.
Upstream: https://github.com/ray-project/ray/blob/master/rllib/policy/sample_batch.py
"""

from typing import Any

import numpy as np
import tree

from safe_rllib.core.patcher import Args, Kwargs, Original
from safe_rllib.core.shim import Shim, Target


def holds_only_numbers(column: Any) -> bool:
    return all(type(leaf) is np.ndarray and leaf.dtype.kind in "biuf" for leaf in tree.flatten(column))


def _decompress(wrapped: Original, batch: Any, args: Args, kwargs: Kwargs) -> Any:
    columns = kwargs["columns"]
    if not all(holds_only_numbers(column) for name, column in dict.items(batch) if name in columns):
        return wrapped(columns)
    batch.accessed_keys.update(batch)  # As the walk does. RLlib finds the columns that a loss needs by these.
    return batch


SHIM = Shim(
    name="plain_batches",
    summary="Sees at a glance that a batch is not compressed, which pays for the guards of DQN and SAC.",
    targets=(
        Target(
            "ray.rllib.policy.sample_batch:SampleBatch.decompress_if_needed",
            _decompress,
            ("columns",),
            unless="self.get_interceptor is not None",
        ),
    ),
)
