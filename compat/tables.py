"""Usage: python compat/tables.py [--check]

Writes the tables of the docs that come from the shims' records and from the recorded results. Each stands
between two comments that name it. With --check, it only says which pages are stale.
"""

import inspect
import json
import re
import sys
from typing import Any, Iterable, Sequence

from environment import ROOT
from matrix import CELLS, RELEASES, minor
from record import FOLDER, Record

from safe_rllib.core.releases import OLDEST, spell
from safe_rllib.core.shim import Shim
from safe_rllib.shims import MODULES

_HEADINGS = {
    "runs": "[Runs](usage.md)",
    "updates": "[Updates](updates.md)",
    "sampling": "[Sampling](sampling.md)",
    "models": "[Models](models.md)",
    "state": "[Checkpoints](checkpoints.md)",
    "api": "[Upgrading](upgrading.md)",
    "speed": "[Speed](speed.md)",
}


def table(head: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in (head, ["---"] * len(head), *rows))


def gate(shim: Shim) -> str:
    first, ends = min(target.since for target in shim.targets), [target.before for target in shim.targets]
    since = "" if first == OLDEST else f"from {spell(first)}"
    before = "" if None in ends else f"before {spell(max(ends))}"
    return "all" if shim.additions else ", ".join(filter(None, (since, before))) or "all"


def shims() -> str:
    def row(module: Any) -> Sequence[str]:
        shim = module.SHIM
        link = f"[`{shim.name}`](../{module.__name__.replace('.', '/')}.py)"
        symptom = " ".join(inspect.getdoc(module).partition("Symptom:")[2].partition("Cause:")[0].split())
        summary = "**Correction.** " * shim.corrects + shim.summary + " Cannot be disabled." * shim.required
        return link, gate(shim) if shim.targets else "all", symptom[0].upper() + symptom[1:], summary

    head = ("Shim", "Ray", "Without it", "What it does")
    return "\n".join(
        f"## {heading}\n\n"
        + table(head, (row(own) for own in MODULES if own.__name__.split(".")[2] == folder))
        for folder, heading in _HEADINGS.items()
    )


def releases() -> str:
    def row(record: Record) -> Sequence[Any]:
        in_ci = " (CI)" * any(cell.ray == record.ray for cell in CELLS)
        versions = {"tensorflow": record.versions.get("tensorflow-cpu", ""), **record.versions}
        tools = [
            versions.get(name, "").partition("+")[0] for name in ("python", "torch", "tensorflow", "numpy")
        ]
        failed = record.having("failed")
        outcome = (
            f"**failed**: {', '.join(failed)}" if failed else "**not run**" if record.unsettled else "passed"
        )
        unproved = ", ".join(f"`{name}`" for name in record.having("applied"))
        counts = len(record.having("proved")), len(record.having("not needed", "no fault"))
        return (
            record.ray + in_ci,
            f"**{record.error}**" if record.error else outcome,
            *tools,
            *counts,
            unproved,
        )

    records = [Record.read(ray) for ray in sorted(RELEASES, key=minor)]
    head = (
        "Ray",
        "Result",
        "Python",
        "torch",
        "TensorFlow",
        "numpy",
        "Proved",
        "Not needed",
        "Applied, not proved",
    )
    passed = sum(not record.unsettled for record in records)
    return f"{passed} of {len(records)} releases pass.\n\n" + table(head, map(row, records))


def examples() -> str:
    recorded = json.loads((FOLDER / "examples.json").read_text())
    rows = [(*name.split(maxsplit=1), own["outcome"], len(own["messages"])) for name, own in recorded.items()]
    return table(("Ray", "Script", "Outcome", "Messages"), rows)


def main() -> int:
    makers = {maker.__name__: maker for maker in (shims, releases, examples)}
    stale = []
    for page in sorted((ROOT / "docs").glob("*.md")):
        text = page.read_text()
        fresh = re.sub(
            r"(?s)(<!-- table: (\w+) -->\n).*?(<!-- end of table -->)",
            lambda found: f"{found[1]}\n{makers[found[2]]()}\n{found[3]}",
            text,
        )
        if fresh != text and "--check" in sys.argv:
            stale.append(page.name)
        elif fresh != text:
            page.write_text(fresh)
    if stale:
        print(f"Stale: {', '.join(stale)}. Run `python compat/tables.py`.")
    return int(bool(stale))


if __name__ == "__main__":
    sys.exit(main())
