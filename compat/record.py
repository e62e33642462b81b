"""What the sweep has found on one release, as it is kept in `results/`."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Dict, List

from safe_rllib.shims import SHIMS

FOLDER = Path(__file__).with_name("results")

# What one run says of a shim. Where the runs in several frameworks differ, the later state here counts.
STATES = ("not needed", "no fault", "applied", "proved", "failed")


@dataclass
class Record:
    ray: str
    day: str = ""
    error: str = ""  # Why the release could not be installed or run.
    versions: Dict[str, str] = field(default_factory=dict)
    shims: Dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, ray: str) -> "Record":
        path = FOLDER / f"{ray}.json"
        return cls(**json.loads(path.read_text())) if path.exists() else cls(ray)

    def write(self) -> None:
        FOLDER.mkdir(exist_ok=True)
        lines = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in asdict(self).items()]
        (FOLDER / f"{self.ray}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")

    def having(self, *states: str) -> List[str]:
        return [shim.name for shim in SHIMS if self.shims.get(shim.name, "not run") in states]

    @property
    def unsettled(self) -> List[str]:
        return self.having("failed", "not run")
