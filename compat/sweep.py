"""Usage: python compat/sweep.py [RELEASE ...]

Runs the proofs of every shim on every minor release of Ray, and records the results. What has been settled
is not run again, so a sweep can be stopped and resumed. Needs Linux and root.
"""

import argparse
import datetime
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Dict, List, Optional

from environment import ROOT, Environment, Failure, built_wheel, created
from matrix import RELEASES, Cell, whole
from record import STATES, Record
from tqdm import tqdm

LOGS = ROOT / "build" / "sweep"
_RECORDED = ("torch", "tensorflow", "tensorflow-cpu", "numpy", "gym", "gymnasium", "wrapt")
_NO_TESTS = 5  # The exit code of pytest.


def prove(environment: Environment, run: str, shims: List[str], log: List[str]) -> Optional[Dict[str, str]]:
    """Each shim's state by one run, or `None` if the run did not get to its end."""
    with tempfile.TemporaryDirectory() as folder:
        evidence = Path(folder, "evidence.json")
        try:
            environment.run(f"{run} --proofs={','.join(shims)} --evidence={evidence} || [ $? = {_NO_TESTS} ]")
        except Failure as failure:
            log.append(str(failure))
        return json.loads(evidence.read_text()) if evidence.exists() else None


def sweep(cell: Cell, shims: List[str], wheel: Path) -> Record:
    record, log = Record.read(cell.ray), []
    try:
        with created(cell, wheel) as environment:
            versions = {name: own for name, own in environment.versions().items() if name in _RECORDED}
            record.versions = {"python": cell.python, **versions}
            found = [prove(environment, run, shims, log) for run in cell.runs]
        record.error = "could not be run" if None in found else ""
    except Failure as failure:
        log.append(str(failure))
        record.error = "could not be installed"
    for shim in shims:
        record.shims[shim] = (
            "not run" if record.error else max((run[shim] for run in found), key=STATES.index)
        )
    record.day = str(datetime.date.today())
    record.write()
    (LOGS / f"{cell.name}.log").write_text("\n".join(log))
    return record


def main() -> int:
    cells = {cell.name: cell for cell in map(whole, RELEASES)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("releases", nargs="*", help="such as 2.10; by default all")
    parser.add_argument("--again", nargs="+", default=[], metavar="SHIM", help="run these even if settled")
    parser.add_argument("--jobs", type=int, default=2, help="releases to run at once")
    arguments = parser.parse_args()
    for given, known in ((arguments.releases, cells), (arguments.again, Record("").unsettled)):
        if not set(given) <= set(known):
            parser.error(f"choose from {', '.join(known)}")
    chosen = [cells[name] for name in arguments.releases or cells]
    due = {cell: sorted({*Record.read(cell.ray).unsettled, *arguments.again}) for cell in chosen}

    LOGS.mkdir(parents=True, exist_ok=True)
    with built_wheel() as wheel, ThreadPoolExecutor(arguments.jobs) as pool:
        jobs = [pool.submit(sweep, cell, shims, wheel) for cell, shims in due.items() if shims]
        try:
            for job in tqdm(as_completed(jobs), total=len(jobs), unit="release"):
                record = job.result()
                tqdm.write(f"Ray {record.ray}: {record.error or ', '.join(record.unsettled) or 'passed'}")
        finally:
            for job in jobs:
                job.cancel()
    failed = [cell.name for cell in chosen if Record.read(cell.ray).unsettled]
    print(f"{len(chosen) - len(failed)} of {len(chosen)} releases pass. The logs of failures are in {LOGS}.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
