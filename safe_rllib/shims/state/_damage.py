"""Finds the parts of a checkpoint that are missing or cut short."""

import json
import pickle
import pickletools
import posixpath
import zipfile
from typing import IO, Collection, Dict, Iterator, List, Optional

from safe_rllib.shims.state._folder import MANIFEST, Folder

_CONSTRUCTOR = "class_and_ctor_args.pkl"
_MODULES = "learner_group/learner/rl_module"
_OWN_FOLDERS = ("policies/", "learner/", "learner_group/", "env_runner/", "eval_env_runner/")
_OWN_FILES = ("algorithm_state.", "rllib_checkpoint.json", _CONSTRUCTOR, "checkpoint-", "safe_rllib_state.")

_BYTEARRAY8 = b"\x96"  # Python 3.7 has no name for it, though Ray writes it there.
_BYTES_OF_LENGTH = {
    **dict.fromkeys((pickle.FRAME, pickle.BINBYTES8, pickle.BINUNICODE8, _BYTEARRAY8), 8),
    **dict.fromkeys((pickle.BINBYTES, pickle.BINUNICODE), 4),
}
_ARGUMENTS = {opcode.code.encode("latin-1"): opcode.arg for opcode in pickletools.opcodes if opcode.arg}


def find(folder: Folder, policy_ids: Optional[Collection[str]] = None) -> List[str]:
    """Each fault, in words. With `policy_ids`, the other policies need not be there."""
    sizes, manifest = folder.sizes(), folder.manifest()
    if not sizes:
        return ["it has no files, or its first save never finished"]
    if manifest is not None and manifest["files"] is None:
        return ["a save was stopped while it overwrote the files"]
    listed: Dict[str, int] = {} if manifest is None else manifest["files"]
    # A file of another size may have been replaced on purpose, so it is read through.
    suspects = [
        name for name in sizes if sizes[name] != listed.get(name) and (name in listed or is_rllibs(name))
    ]
    cut = [name for name in suspects if _is_needed(name, policy_ids) and not _is_whole(folder, name)]
    if cut:
        return [f"{name} is cut short, at {sizes[name]:,} bytes" for name in cut]
    expected = listed if manifest else set(_parts_of_any_checkpoint(folder, sizes))
    missing = [name for name in expected if _is_needed(name, policy_ids) and not _has(sizes, name)]
    return [f"{name} is missing" for name in sorted({_outermost_missing(sizes, name) for name in missing})]


def missing_parts(folder: Folder, sizes: Dict[str, int]) -> List[str]:
    """For a checkpoint that has no manifest yet."""
    return sorted(name for name in set(_parts_of_any_checkpoint(folder, sizes)) if not _has(sizes, name))


def _parts_of_any_checkpoint(folder: Folder, sizes: Dict[str, int]) -> Iterator[str]:
    """What RLlib's own files say must be there. A name that ends in "." or "/" is a prefix."""
    if _has(sizes, "checkpoint-"):  # Ray 2.0 has this one file.
        return
    yield "algorithm_state."
    if "rllib_checkpoint.json" in sizes and _has(sizes, "algorithm_state.pkl"):
        with folder.read("rllib_checkpoint.json") as file:
            info = json.load(file)
        yield from (f"policies/{name}/policy_state." for name in info.get("policy_ids") or ())
        if info.get("checkpoint_version") == "1.2":
            yield "learner/"
    if not (_CONSTRUCTOR in sizes or _has(sizes, "learner_group/")):
        return
    yield from (_CONSTRUCTOR, "learner_group/state.", "learner_group/learner/state.", f"{_MODULES}/")
    for part in {posixpath.dirname(name) for name in sizes if name.startswith(_OWN_FOLDERS)}:
        if f"{part}/{_CONSTRUCTOR}" in sizes and not _has(sizes, f"{part}/state."):
            yield f"{part}/{'module_' * part.startswith(_MODULES)}state."
    if f"{_MODULES}/{_CONSTRUCTOR}" in sizes:
        keywords = folder.unpickle(f"{_MODULES}/{_CONSTRUCTOR}")["ctor_args_and_kwargs"][1]
        yield from (f"{_MODULES}/{name}/module_state." for name in keywords.get("rl_module_specs") or ())
    if _has(sizes, "env_runner/"):
        yield from ("env_runner/state.", "env_runner/env_to_module_connector/state.")


def _has(sizes: Dict[str, int], name: str) -> bool:
    return name in sizes or (name.endswith((".", "/", "-")) and any(own.startswith(name) for own in sizes))


def _outermost_missing(sizes: Dict[str, int], name: str) -> str:
    parent = posixpath.dirname(name.rstrip("/"))
    if parent and not _has(sizes, f"{parent}/"):
        return _outermost_missing(sizes, f"{parent}/")
    return f"{name}pkl" if name.endswith(".") else name


def is_rllibs(name: str) -> bool:
    is_known = posixpath.basename(name).startswith((*_OWN_FILES, "state.", "module_state.", "policy_state."))
    return is_known and ("/" not in name or name.startswith(_OWN_FOLDERS)) and not name.startswith("state.")


def _is_needed(name: str, policy_ids: Optional[Collection[str]]) -> bool:
    parts = name.split("/")
    if parts[0] != "policies":
        return name != MANIFEST
    return parts[2:3] != ["model"] and (policy_ids is None or parts[1] in policy_ids)  # Exports are not read.


def _is_whole(folder: Folder, name: str) -> bool:
    with folder.read(name) as file:
        start, size = file.read(2), file.seek(0, 2)
        file.seek(0)
        if start == b"PK":
            return zipfile.is_zipfile(file)
        try:
            if name.endswith(".json"):
                json.load(file)
            return _pickle_ends(file, size) if start[:1] == pickle.PROTO else size > 0
        except ValueError:
            return False


def _pickle_ends(file: IO[bytes], size: int) -> bool:
    """Skips from frame to frame, so it reads little and runs none of the pickle's code."""
    for code in iter(lambda: file.read(1), b""):
        if code == pickle.STOP:
            return True
        if code in _BYTES_OF_LENGTH:
            end = int.from_bytes(file.read(_BYTES_OF_LENGTH[code]), "little") + file.tell()
            if end >= size:
                return (
                    end == size
                    and code == pickle.FRAME
                    and file.seek(size - 1) > 0
                    and file.read(1) == pickle.STOP
                )
            file.seek(end)
        elif code in _ARGUMENTS:
            _ARGUMENTS[code].reader(file)
    return False
