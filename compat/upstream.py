"""Usage: python compat/upstream.py

Runs the tests that Ray 2.0.1 ships for the modules that the shims patch, with and without the shims, and
records each difference. Later releases ship no tests.
"""

import collections
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Dict
from xml.etree import ElementTree

from environment import Environment, built_wheel, created
from matrix import UPSTREAM_TESTS, whole
from record import FOLDER

_OUTCOMES = {"failure": "failed", "error": "failed", "skipped": "skipped"}


def outcomes(environment: Environment, options: str) -> Dict[str, str]:
    """Each file has a process of its own, as in Ray's CI."""
    [rllib] = environment.folder.glob("lib/*/site-packages/ray/rllib")
    found = {}
    for test in UPSTREAM_TESTS:
        with tempfile.TemporaryDirectory() as home:
            report = Path(home, "report.xml")
            variables = f"HOME={home} RAY_TMPDIR={home} RAY_OVERRIDE_RESOURCES='{{\"CPU\": 8}}'"
            command = f"pytest --noconftest --timeout=240 --junitxml={report} {options} {rllib}/{test}"
            environment.run(f"cd {home}; {variables} {command}; true")
            for case in ElementTree.parse(report).iter("testcase"):
                bad = next((child for child in case if child.tag in _OUTCOMES), None)
                outcome = "passed" if bad is None else f"{_OUTCOMES[bad.tag]}: {bad.get('message', '')[:300]}"
                found[f"{Path(test.split()[0]).stem}::{case.get('name')}"] = outcome
        print(test, options, flush=True)
    return found


def main() -> None:
    with built_wheel() as wheel, created(whole("2.0.1"), wheel) as environment, ThreadPoolExecutor() as pool:
        stock, guarded = pool.map(lambda options: outcomes(environment, options), ("", "-p safe_rllib.auto"))
    kinds = {name: [run.get(name, "not run").partition(":")[0] for run in (stock, guarded)] for name in stock}
    record = {
        "counts": collections.Counter("stock {}, guarded {}".format(*pair) for pair in kinds.values()),
        "differences": {
            name: {"stock": stock[name], "guarded": guarded.get(name)}
            for name, pair in kinds.items()
            if len(set(pair)) > 1
        },
        "fail either way": [name for name, pair in kinds.items() if set(pair) == {"failed"}],
    }
    (FOLDER / "upstream.json").write_text(json.dumps(record, indent=1) + "\n")
    print(json.dumps(record, indent=1))


if __name__ == "__main__":
    main()
