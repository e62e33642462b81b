"""Refuses a checkpoint with a missing or truncated part, before the algorithm has changed.

Symptom: a resumed run performs like a random policy, or a restore fails half-way with "pickle data was
truncated".
Cause: the new stack skips any component whose folder is missing, and both stacks load part by part.
Upstream: https://github.com/ray-project/ray/blob/master/rllib/utils/checkpoints.py
"""

from typing import Any, Optional

from safe_rllib.core import releases
from safe_rllib.core.errors import CheckpointError
from safe_rllib.core.patcher import Args, Kwargs, Original, outermost_only
from safe_rllib.core.shim import Shim, Target, for_algorithms
from safe_rllib.shims.state import _damage, _journal
from safe_rllib.shims.state._folder import Folder, folder_of

_MOST_FAULTS_LISTED = 8


def _check(folder: Optional[Folder], policy_ids: Any = None) -> None:
    if folder is None:
        return
    _journal.finish(folder)
    faults = _damage.find(folder, policy_ids)
    if faults:
        raise CheckpointError(
            f"The checkpoint {folder.path} is damaged: {'; '.join(faults[:_MOST_FAULTS_LISTED])}. "
            "Nothing was restored. Use an earlier checkpoint, or load an intact part with "
            "restore_from_path(..., component=...)."
        )


@outermost_only
def _load(wrapped: Original, algorithm: Any, args: Args, kwargs: Kwargs) -> Any:
    checkpoint = releases.checkpoint_argument(args, kwargs)
    if kwargs.get("component") is None:
        _check(folder_of(checkpoint, kwargs.get("filesystem")), kwargs.get("policy_ids"))
    return wrapped(*args, **kwargs)


def _restore(wrapped: Original, trainable: Any, args: Args, kwargs: Kwargs) -> Any:
    """Tune sets its counters before it lets the algorithm see the checkpoint."""
    counters = {name: vars(trainable).get(name) for name in releases.TUNE_COUNTERS}
    try:
        return wrapped(*args, **kwargs)
    except CheckpointError:
        vars(trainable).update(counters)
        raise


_ALGORITHM = "ray.rllib.algorithms.algorithm:Algorithm"

SHIM = Shim(
    name="damaged_checkpoints",
    summary="Refuses a checkpoint with a missing or truncated part, before the algorithm has changed.",
    targets=(
        Target("ray.tune.trainable.trainable:Trainable.restore", for_algorithms(_restore)),
        Target(f"{_ALGORITHM}.load_checkpoint", _load),
        Target(f"{_ALGORITHM}.from_checkpoint", _load, since=(2, 1)),
        Target(f"{_ALGORITHM}.restore_from_path", _load, since=(2, 33)),
    ),
)
