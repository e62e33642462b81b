"""Usage: python compat/examples.py [WORD]

Runs example scripts that Ray ships under `safe-rllib run`, and records all that the guards say and count in
any process. One that fails is run on stock RLlib too. With WORD, only the scripts that have it in their name.
"""

import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Dict

from environment import Environment, Failure, built_wheel, created
from matrix import EXAMPLES, whole
from record import FOLDER

RECORD = FOLDER / "examples.json"
_COUNTERS = ("skipped_updates", "empty_batches", "bad_env_steps")
_LISTENER = """
import logging, os
logging.getLogger("safe_rllib").addHandler(logging.FileHandler(os.path.expanduser("~/said"), delay=True))
"""


def attempt(environment: Environment, runner: str, script: str) -> Dict[str, Any]:
    [examples] = environment.folder.glob("lib/*/site-packages/ray/rllib/examples")
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        (home / "sitecustomize.py").write_text(_LISTENER)
        (home / "said").touch()
        # The scripts ask for more CPUs than a small machine has.
        variables = f"HOME={home} RAY_TMPDIR={home} PYTHONPATH={home} RAY_OVERRIDE_RESOURCES='{{\"CPU\": 8}}'"
        environment.run(f"cd {home} && {variables} timeout 300 {runner} {examples}/{script}")
        lines = [line for path in home.rglob("result.json") for line in path.read_text().splitlines()]
        results = [json.loads(line).get("safe_rllib", {}) for line in lines]
        counted = sum(result.get(name, 0) for result in results for name in _COUNTERS)
        messages = sorted(set((home / "said").read_text().splitlines()))
    return {"outcome": "**counted a fault**" if counted else "works", "messages": messages}


def examine(environment: Environment, script: str) -> Dict[str, Any]:
    try:
        return attempt(environment, "safe-rllib run", script)
    except Failure as failure:
        print(f"==== {script}: {str(failure)[-6000:]}")
    try:
        attempt(environment, "python", script)
    except Failure:
        return {"outcome": "fails on stock too", "messages": []}
    return {"outcome": "**fails**", "messages": []}


def main(word: str = "") -> int:
    recorded = json.loads(RECORD.read_text()) if RECORD.exists() else {}

    def run(ray: str) -> None:
        scripts = [script for script in EXAMPLES[ray] if word in script]
        if not scripts:
            return
        cell = whole(ray)
        with created(cell._replace(packages=(*cell.packages, "pygame")), wheel) as environment:
            for script in scripts:
                name = f"{ray} {script.split()[0]}"
                recorded[name] = examine(environment, script)
                print(name, recorded[name], flush=True)

    with built_wheel() as wheel, ThreadPoolExecutor() as pool:
        list(pool.map(run, EXAMPLES))
    RECORD.write_text(json.dumps(recorded, indent=1, sort_keys=True) + "\n")
    return int(any("**" in own["outcome"] for own in recorded.values()))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
