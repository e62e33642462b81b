"""What an examination has found, as text and as JSON."""

import json
from typing import Dict, List, NamedTuple


class Problem(NamedTuple):
    what: str
    remedy: str


class Report(NamedTuple):
    facts: Dict[str, Dict[str, str]]  # Tables, by their titles.
    problems: List[Problem]

    def as_json(self) -> str:
        return json.dumps(
            {**self.facts, "problems": [problem._asdict() for problem in self.problems]}, indent=2
        )

    def as_text(self) -> str:
        lines = []
        for title, table in self.facts.items():
            lines += [f"{title.capitalize()}:", *(f"  {name:26}{value}" for name, value in table.items()), ""]
        for problem in self.problems:
            lines += [f"Problem: {problem.what}", f"  {problem.remedy}"]
        return "\n".join(lines if self.problems else [*lines, "No problems found."])
