"""Usage: python compat/run.py [CELL ...]

Runs the cells of the matrix that CI tests. Needs Linux and root.
"""

import argparse
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import List

from environment import ROOT, Failure, built_wheel, created
from matrix import CELLS, Cell


def test(cell: Cell, wheel: Path) -> List[str]:
    """Run one cell, and return the output of whatever failed."""
    failures, start = [], time.monotonic()
    try:
        with created(cell, wheel) as environment:
            for run in cell.runs:
                try:
                    outcome = [line for line in environment.run(run).splitlines() if " passed" in line][-1]
                except Failure as failure:
                    failures.append(f"==== Ray {cell.name}: {failure}")
                    outcome = "FAILED"
                print(
                    f"Ray {cell.name:14}{time.monotonic() - start:4.0f} s  {run[:32]:34}{outcome}", flush=True
                )
    except Failure as failure:
        failures.append(f"==== Ray {cell.name} could not be installed: {failure}")
    return failures


def main() -> int:
    cells = {cell.name: cell for cell in CELLS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cells", nargs="*", help=f"by default all: {', '.join(cells)}")
    parser.add_argument("--jobs", type=int, default=2, help="cells to run at once")
    parser.add_argument("--beside", metavar="COMMAND", help="a command that takes one of the jobs first")
    parser.add_argument("--list", action="store_true", help="print the cells' names as JSON")
    arguments = parser.parse_args()
    if not set(arguments.cells) <= set(cells):
        parser.error(f"choose cells from {', '.join(cells)}")
    if arguments.list:
        print(json.dumps(arguments.cells or list(cells)))
        return 0

    with built_wheel() as wheel, ThreadPoolExecutor(arguments.jobs) as pool:
        beside = pool.submit(subprocess.call, arguments.beside or "true", shell=True, cwd=ROOT)
        results = list(pool.map(lambda name: test(cells[name], wheel), arguments.cells or cells))
    print(*(failure for failures in results for failure in failures), sep="\n")
    return int(any(results) or beside.result() != 0)


if __name__ == "__main__":
    sys.exit(main())
