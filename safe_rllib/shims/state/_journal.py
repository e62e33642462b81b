"""Replaces the files of a local checkpoint so that, wherever a save stops, one whole checkpoint remains.

A save writes into a stage inside the folder, and writes the manifest last. Until then, the folder holds the
old checkpoint. From then on the new one counts, and whoever next opens the folder finishes moving it in.
"""

import contextlib
import os
import shutil
from pathlib import Path
from typing import Iterable

from safe_rllib.core.errors import CheckpointError
from safe_rllib.shims.state._folder import MANIFEST, STAGE, Folder


def begin(folder: Folder) -> Folder:
    finish(folder)
    abandon(folder)
    os.makedirs((folder / STAGE).path)
    return folder / STAGE


def abandon(folder: Folder) -> None:
    shutil.rmtree((folder / STAGE).path, ignore_errors=True)


def finish(folder: Folder) -> None:
    """Move a complete stage into place. It can be stopped and called again at any point."""
    stage = folder / STAGE
    manifest = None if folder.filesystem else stage.manifest()
    if manifest is None:
        return
    try:
        for name in os.listdir(stage.path):
            if name != MANIFEST:
                _move(Path(stage.path, name), Path(folder.path, name))
        outdated = (folder.manifest() or {}).get("files") or {}
        _remove(folder, outdated.keys() - manifest["files"].keys())
        _move(Path(stage.path, MANIFEST), Path(folder.path, MANIFEST))
    except OSError as error:
        raise CheckpointError(
            f"A complete checkpoint in {stage.path} could not be moved into {folder.path}: {error}. "
            "Make the folder writable. The next save or restore then finishes the move."
        ) from error
    abandon(folder)


def _move(source: Path, target: Path) -> None:
    """Folders are merged, since the user may keep files in them. Where renaming fails, `move` copies."""
    if source.is_dir() and target.is_dir():
        for child in list(source.iterdir()):
            _move(child, target / child.name)
    else:
        shutil.move(str(source), str(target))


def _remove(folder: Folder, names: Iterable[str]) -> None:
    """Remove the files of an earlier checkpoint, and the folders that this leaves empty."""
    for name in names:
        path = Path(folder.path, name)
        if ".." not in name and not os.path.isabs(name):
            with contextlib.suppress(OSError):
                path.unlink()
                os.removedirs(path.parent)
