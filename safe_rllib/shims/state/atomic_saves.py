"""Keeps the previous checkpoint loadable when a save fails or is killed, and accepts relative paths.

Symptom: after a crash during `save()`, no checkpoint in that folder loads. A relative path raises
"ArrowInvalid: URI has empty scheme".
Cause: RLlib overwrites the files one by one, and reads every path as a URI.
Upstream: https://github.com/ray-project/ray/blob/master/rllib/utils/checkpoints.py
"""

import copy
import functools
import os
import shutil
import tempfile
from typing import Any

from safe_rllib.core import releases
from safe_rllib.core.errors import CheckpointError
from safe_rllib.core.patcher import Args, Kwargs, Original, View, intercept_shared, outermost_only
from safe_rllib.core.shim import Shim, Target, for_algorithms
from safe_rllib.shims.state import _damage, _journal
from safe_rllib.shims.state._folder import MANIFEST, Folder, folder_of


@outermost_only
def _save(wrapped: Original, algorithm: Any, args: Args, kwargs: Kwargs) -> Any:
    parameter = "path" if "path" in kwargs else "checkpoint_dir"
    folder = folder_of(kwargs[parameter] or tempfile.mkdtemp(), kwargs.get("filesystem"))
    assert folder is not None
    if folder.filesystem is not None:
        return _save_in_place(functools.partial(wrapped, **kwargs), folder)
    stage = _journal.begin(folder)
    try:
        saved = wrapped(**{**kwargs, parameter: stage.path})
        sizes = stage.sizes()
        # RLlib does not notice when a remote Learner fails to write.
        may_lack_parts = releases.remote_learners(algorithm) and not kwargs.get("state")
        missing = _damage.missing_parts(stage, sizes) if may_lack_parts else []
        if missing:
            raise CheckpointError(
                f"Saving to {folder.path} did not write {', '.join(missing)}, so the folder was left as it "
                "was. See the Learners' logs, and check that the disk has room."
            )
    except BaseException:
        _journal.abandon(folder)
        raise
    _journal.commit(folder, sizes)
    # Tune insists on getting back the path that it gave.
    given = os.fspath(kwargs[parameter]) if parameter == "checkpoint_dir" else folder.path
    return saved.replace(stage.path, given, 1) if isinstance(saved, str) else saved


def _save_in_place(save: Original, folder: Folder) -> Any:
    """Object stores cannot rename. There, a torn checkpoint is at least marked as one."""
    folder.filesystem.create_dir(folder.path, recursive=True)
    listed = (folder.manifest() or {}).get("files") or {}
    foreign = {name for name in folder.sizes() if name not in listed and not _damage.is_rllibs(name)}
    folder.write_manifest(None)
    saved = save()
    folder.write_manifest(
        {name: size for name, size in folder.sizes().items() if name not in {*foreign, MANIFEST}}
    )
    return saved


def _make_folder(wrapped: Original, algorithm: Any, args: Args, kwargs: Kwargs) -> Any:
    """Tune empties the folder of an iteration before it saves there a second time."""
    with intercept_shared(shutil, "rmtree", lambda *_: None):
        return wrapped(*args, **kwargs)


def _with_absolute_path(wrapped: Original, _: Any, args: Args, kwargs: Kwargs) -> Any:
    parameter = "path" if "path" in kwargs else "checkpoint"
    path = kwargs[parameter]
    if isinstance(path, (str, os.PathLike)) and kwargs["filesystem"] is None and "://" not in str(path):
        kwargs[parameter] = os.path.abspath(path)
    return wrapped(**kwargs)


_ALGORITHM = "ray.rllib.algorithms.algorithm:Algorithm"
_CHECKPOINTS = "ray.rllib.utils.checkpoints"


def _statistic(wrapped: Any, statistic: Any, args: Args, kwargs: Kwargs) -> Any:
    """A learner thread logs on during a save. RLlib fails if the values grow while it converts them."""
    return wrapped.__func__(View(statistic, values=copy.copy(statistic.values)))


SHIM = Shim(
    name="atomic_saves",
    summary="Keeps the previous checkpoint loadable when a save fails or is killed; takes relative paths.",
    targets=(
        Target(f"{_ALGORITHM}.save_checkpoint", _save, ("checkpoint_dir",)),
        Target(
            f"{_CHECKPOINTS}:Checkpointable.save_to_path", for_algorithms(_save), ("path",), since=(2, 33)
        ),
        Target(
            "ray.tune.trainable.trainable:Trainable._create_checkpoint_dir",
            for_algorithms(_make_folder),
            since=(2, 1),
            before=(2, 7),
        ),
        Target(f"{_CHECKPOINTS}:get_checkpoint_info", _with_absolute_path, ("filesystem",), since=(2, 38)),
        *(
            Target(
                f"{_CHECKPOINTS}:Checkpointable.{name}", _with_absolute_path, ("filesystem",), since=(2, 38)
            )
            for name in ("save_to_path", "restore_from_path", "from_checkpoint")
        ),
        *(
            Target("ray.rllib.utils.metrics.stats:Stats.get_state", _statistic, since=since, before=before)
            for since, before in (((2, 40), (2, 45)), ((2, 48), (2, 53)))
        ),
    ),
)
