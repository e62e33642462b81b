"""Usage: python compat/run.py [CELL ...]

Builds each environment of the matrix with uv, installs the project's wheel into it, checks that this
changed the version of nothing, and runs the tests with no network but loopback. Needs Linux and root.
"""

import argparse
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import List, Set

from matrix import CELLS, Cell

ROOT = Path(__file__).resolve().parent.parent
SECONDS_PER_COMMAND = 1200  # Old Ray releases can hang in `ray.init()`, out of pytest's reach.


def call(*command: object) -> str:
    words = [str(word) for word in command]
    return subprocess.check_output(
        words, cwd=ROOT, stderr=subprocess.STDOUT, text=True, timeout=SECONDS_PER_COMMAND
    )


def create(cell: Cell, folder: Path, wheel: Path) -> None:
    def install(*requirements: object) -> Set[str]:
        call("uv", "pip", "install", "--python", folder, "--compile-bytecode", *requirements)
        return set(call("uv", "pip", "freeze", "--quiet", "--python", folder).splitlines())

    call("uv", "venv", "--python", cell.python, folder)
    install(*(["--exclude-newer", cell.date] if cell.date else []), cell.ray, *cell.packages)
    working = install(cell.torch)
    changed = working - install(wheel)
    if changed:
        raise subprocess.CalledProcessError(
            1, "install", f"Installing safe_rllib replaced {sorted(changed)}."
        )
    install(f"{wheel}[test]")


def test(cell: Cell, wheel: Path) -> List[str]:
    """Run one cell, and return the output of whatever failed."""
    failures = []
    with tempfile.TemporaryDirectory() as folder:
        for run in ("install", *cell.runs):
            start = time.monotonic()
            try:
                if run == "install":
                    create(cell, Path(folder), wheel)
                    outcome = "changed no version"
                else:
                    pytest = [
                        Path(folder, "bin", "pytest"),
                        "-q",
                        "-p",
                        "no:cacheprovider",
                        *shlex.split(run),
                    ]
                    lines = call(ROOT / ".ci" / "loopback-only", *pytest).splitlines()
                    outcome = [line for line in lines if " passed" in line][-1]
            except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
                failures.append(f"==== Ray {cell.name}, {run}: {error}\n{error.output}")
                outcome = "FAILED"
            print(f"Ray {cell.name:7}{run[:30]:32}{time.monotonic() - start:4.0f} s  {outcome}", flush=True)
            if failures and run == "install":
                break
    return failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cells", nargs="*", help="by default all: " + ", ".join(cell.name for cell in CELLS))
    parser.add_argument("--jobs", type=int, default=2, help="cells to run at once")
    parser.add_argument("--beside", metavar="COMMAND", help="a command that takes one of the jobs first")
    arguments = parser.parse_args()
    cells = {cell.name: cell for cell in CELLS}
    if not set(arguments.cells) <= set(cells):
        parser.error(f"choose cells from {', '.join(cells)}")

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(arguments.jobs) as pool:
        call("uv", "build", "--out-dir", folder)
        [wheel] = Path(folder).glob("*.whl")
        beside = pool.submit(subprocess.call, arguments.beside or "true", shell=True, cwd=ROOT)
        results = list(pool.map(lambda name: test(cells[name], wheel), arguments.cells or cells))
    print(*(failure for failures in results for failure in failures), sep="\n")
    return int(any(results) or beside.result() != 0)


if __name__ == "__main__":
    sys.exit(main())
