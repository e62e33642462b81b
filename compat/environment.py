"""Builds a cell's environment with uv, and runs commands there with no network but loopback."""

import contextlib
import datetime
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Dict, Iterator, NamedTuple

from matrix import RELEASES, Cell

ROOT = Path(__file__).resolve().parent.parent
SECONDS_PER_COMMAND = 900  # Old Ray releases can hang in `ray.init()`, out of pytest's reach.
_DAYS_OF_GRACE = datetime.timedelta(14)


class Failure(Exception):
    """A command has failed. The message holds what it printed."""


class Environment(NamedTuple):
    folder: Path

    def versions(self) -> Dict[str, str]:
        lines = _call("uv", "pip", "list", "--quiet", "--format=freeze", "--python", self.folder).splitlines()
        return dict(line.split("==") for line in lines)

    def install(self, *requirements: object) -> Dict[str, str]:
        _call("uv", "pip", "install", "--python", self.folder, *requirements)
        return self.versions()

    def run(self, command: str) -> str:
        """Without bytecode, each process that Ray starts would take 10 s longer."""
        path = f"{self.folder / 'bin'}{os.pathsep}{os.environ['PATH']}"
        variables = {"PATH": path, "PYTHONDONTWRITEBYTECODE": "", "PYTEST_ADDOPTS": "-q -p no:cacheprovider"}
        return _call(ROOT / ".ci" / "loopback-only", "bash", "-c", command, **variables)


@contextlib.contextmanager
def built_wheel() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        _call("uv", "build", "--out-dir", folder)
        yield next(Path(folder).glob("*.whl"))


@contextlib.contextmanager
def created(cell: Cell, wheel: Path) -> Iterator[Environment]:
    """Raises `Failure` too if installing the wheel changes the version of any package."""
    ray = ["ray[rllib]"]
    if cell.ray:
        day = datetime.date.fromisoformat(RELEASES[cell.ray]) + _DAYS_OF_GRACE
        ray = [f"ray[rllib]=={cell.ray}", "--exclude-newer", str(day)]
    with tempfile.TemporaryDirectory() as folder:
        environment = Environment(Path(folder))
        _call("uv", "venv", "--python", cell.python, folder)
        environment.install(*ray, "pyarrow", *cell.packages)  # Some releases need it, and do not say so.
        environment.install(f"torch=={cell.torch}")
        working = environment.install("setuptools<70")  # Early releases import its `pkg_resources._vendor`.
        changed = working.items() - environment.install(wheel).items()
        if changed:
            raise Failure(f"Installing safe_rllib replaced {sorted(changed)}.")
        environment.install(f"{wheel}[test]")
        yield environment


def _call(*command: object, **variables: str) -> str:
    try:
        return subprocess.check_output(
            [str(word) for word in command],
            cwd=ROOT,
            env={**os.environ, **variables},
            stderr=subprocess.STDOUT,
            text=True,
            timeout=SECONDS_PER_COMMAND,
        )
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
        raise Failure(f"{error}\n{error.output}") from error
