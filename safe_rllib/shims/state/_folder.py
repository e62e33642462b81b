"""A checkpoint's folder, on the local disk or on a pyarrow filesystem, and the manifest of its files."""

import json
import os
import posixpath
from typing import IO, Any, Dict, Iterator, NamedTuple, Optional, Tuple

from safe_rllib.core.errors import CheckpointError

FORMAT = 1
MANIFEST = "safe_rllib_manifest.json"
STAGE = ".safe_rllib_saving"


class Folder(NamedTuple):
    path: str
    filesystem: Any = None  # `None` for the local disk.

    def __truediv__(self, name: str) -> "Folder":
        return Folder(posixpath.join(self.path, name), self.filesystem)

    def sizes(self) -> Dict[str, int]:
        """Of every file, by its path in the folder. An unfinished save is no part of it."""
        if self.filesystem is None:
            found = dict(_local_sizes(self.path)) if os.path.isdir(self.path) else {}
        else:
            from pyarrow.fs import FileSelector

            listed = self.filesystem.get_file_info(FileSelector(self.path, True, recursive=True))
            found = {entry.path: entry.size for entry in listed if entry.is_file}
        start = len(os.path.join(self.path, ""))
        sizes = {path[start:].replace(os.sep, "/"): size for path, size in found.items()}
        return {name: size for name, size in sizes.items() if not name.startswith(STAGE)}

    def has(self, name: str) -> bool:
        path = (self / name).path
        return (
            os.path.isfile(path)
            if self.filesystem is None
            else bool(self.filesystem.get_file_info(path).is_file)
        )

    def read(self, name: str) -> IO[bytes]:
        path = (self / name).path
        return open(path, "rb") if self.filesystem is None else self.filesystem.open_input_file(path)

    def write(self, name: str) -> IO[bytes]:
        path = (self / name).path
        return open(path, "wb") if self.filesystem is None else self.filesystem.open_output_stream(path)

    def unpickle(self, name: str) -> Any:
        from ray import cloudpickle  # On Python 3.7, only Ray's own reads the protocol that Ray writes.

        with self.read(name) as file:
            return cloudpickle.load(file)

    def manifest(self) -> Optional[Dict[str, Any]]:
        """`None` if there is none, or if it was never finished."""
        if not self.has(MANIFEST):
            return None
        try:
            with self.read(MANIFEST) as file:
                manifest: Dict[str, Any] = json.load(file)
        except ValueError:
            return None
        check_format(manifest["format"], self)
        return manifest

    def write_manifest(self, files: Optional[Dict[str, int]]) -> None:
        """With `None` for `files`, it says that a save has begun to overwrite them."""
        with self.write(MANIFEST) as file:
            file.write(json.dumps({"format": FORMAT, "files": files}).encode())


def _local_sizes(path: str) -> Iterator[Tuple[str, int]]:
    for entry in list(os.scandir(path)):
        if entry.is_dir(follow_symlinks=False):
            yield from _local_sizes(entry.path)
        elif entry.is_file():
            yield entry.path, entry.stat().st_size


def check_format(version: int, folder: Folder) -> None:
    if version > FORMAT:
        raise CheckpointError(
            f"The checkpoint {folder.path} has format {version}, and this safe_rllib reads formats up to "
            f"{FORMAT}. Upgrade safe_rllib."
        )


def folder_of(checkpoint: Any, filesystem: Any = None) -> Optional[Folder]:
    """For a path, a URI or a `Checkpoint`. Ray 2.0 also names a checkpoint by its one file."""
    if not isinstance(checkpoint, (str, os.PathLike)):
        filesystem = getattr(checkpoint, "filesystem", None)
        checkpoint = getattr(checkpoint, "path" if filesystem else "_local_path", None)
    if checkpoint is None:
        return None
    path = os.fspath(checkpoint)
    if filesystem is None and "://" in path:
        from pyarrow.fs import FileSystem

        filesystem, path = FileSystem.from_uri(path)
    if filesystem is not None and filesystem.type_name != "local":
        return Folder(path, filesystem)
    return Folder(os.path.abspath(os.path.dirname(path) if os.path.isfile(path) else path))
