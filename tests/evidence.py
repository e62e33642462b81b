"""The pytest plugin behind `--proofs`, which runs the shims' proofs and records what they show."""

import json
from collections import defaultdict
from pathlib import Path

import pytest

import safe_rllib


class Proofs:
    def __init__(self, config):
        self.wanted, self.path = config.getoption("--proofs").split(","), config.getoption("--evidence")
        self.shims, self.outcomes = {}, defaultdict(set)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        for item in items:
            shims = {shim for marker in item.iter_markers("proves") for shim in marker.args}
            self.shims[item.nodeid] = shims if self.wanted == ["all"] else shims.intersection(self.wanted)
        items[:] = [item for item in items if self.shims[item.nodeid]]

    def pytest_runtest_logreport(self, report):
        if report.failed or (report.passed and report.when == "call"):
            for shim in self.shims[report.nodeid]:
                self.outcomes[shim].add(report.outcome)

    def pytest_sessionfinish(self, exitstatus):
        """`safe_config()` raises if a shim does not find a target, and then there is no record."""
        if self.path and exitstatus != pytest.ExitCode.INTERRUPTED:
            safe_rllib.safe_config()
            states = {name: self.state(name, status.state) for name, status in safe_rllib.status().items()}
            Path(self.path).write_text(json.dumps(states))

    def state(self, shim, status):
        if "failed" in (status, *self.outcomes[shim]):
            return "failed"
        if self.outcomes[shim]:
            return "proved" if status == "applied" else "no fault"
        return status
