"""Replaces the files of a local checkpoint so that, wherever a save stops, one whole checkpoint remains.

A save writes into a stage inside the folder, and writes the manifest last. Until then, the folder holds the
old checkpoint. From then on the new one counts, and whoever next opens the folder finishes moving it in.
"""

import contextlib
import os
import shutil
from pathlib import Path
from typing import Dict, Iterable

from safe_rllib.core.errors import CheckpointError
from safe_rllib.shims.state._folder import MANIFEST, STAGE, Folder


def begin(folder: Folder) -> Folder:
    stage = folder / STAGE
    if os.path.exists(stage.path):
        finish(folder)
        abandon(folder)
    os.makedirs(stage.path)
    return stage


def abandon(folder: Folder) -> None:
    shutil.rmtree((folder / STAGE).path, ignore_errors=True)


def finish(folder: Folder) -> None:
    """Move a complete stage into place. It can be stopped and called again at any point."""
    manifest = None if folder.filesystem else (folder / STAGE).manifest()
    if manifest is not None:
        _move_in(folder, manifest["files"])


def commit(folder: Folder, files: Dict[str, int]) -> None:
    (folder / STAGE).write_manifest(files)
    _move_in(folder, files)


def _move_in(folder: Folder, files: Dict[str, int]) -> None:
    stage = folder / STAGE
    try:
        _move_children(stage.path, folder.path, leave=MANIFEST)
        outdated = (folder.manifest() or {}).get("files") or {}
        _remove(folder, outdated.keys() - files.keys())
        _move_children(stage.path, folder.path)
        os.rmdir(stage.path)
    except OSError as error:
        raise CheckpointError(
            f"A complete checkpoint in {stage.path} could not be moved into {folder.path}: {error}. "
            "Make the folder writable. The next save or restore then finishes the move."
        ) from error


def _move_children(source: str, target: str, leave: str = "") -> None:
    """Folders are merged, since the user may keep files in them. Where renaming fails, `move` copies."""
    for child in [child for child in os.scandir(source) if child.name != leave]:
        own = os.path.join(target, child.name)
        if child.is_dir() and os.path.isdir(own):
            _move_children(child.path, own)
            os.rmdir(child.path)
        else:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(own)  # Renaming over a file makes ext4 write the new one out first.
            shutil.move(child.path, own)


def _remove(folder: Folder, names: Iterable[str]) -> None:
    """Remove the files of an earlier checkpoint, and the folders that this leaves empty."""
    for name in names:
        path = Path(folder.path, name)
        if ".." not in name and not os.path.isabs(name):
            with contextlib.suppress(OSError):
                path.unlink()
                os.removedirs(path.parent)
