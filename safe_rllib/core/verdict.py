"""Decides which faults are rare enough to contain, and which must stop the run."""

import logging
from dataclasses import dataclass
from typing import Dict, Mapping, NamedTuple, Optional, Set, Tuple

from safe_rllib.core.errors import TrainingError
from safe_rllib.core.options import Options

logger = logging.getLogger("safe_rllib")

# A handful of skips in iterations of one or two updates is no pattern yet.
_FEWEST_SKIPS_TO_STOP = 20


class Fault(NamedTuple):
    """Why an update was skipped."""

    description: str  # What happened, the likely cause and the next step.
    rank: int  # Of several faults in one round, the lowest is nearest to the root.
    is_certain: bool


@dataclass
class Tally:
    updates: int = 0
    skips: int = 0
    fault: Optional[Fault] = None

    def add(self, other: "Tally") -> None:
        self.updates += other.updates
        self.skips += other.skips
        if other.fault and (self.fault is None or other.fault.rank < self.fault.rank):
            self.fault = other.fault

    @property
    def is_stalled(self) -> bool:
        return 2 * self.skips > self.updates


class Judge:
    """Keeps one algorithm's counters, warns of each policy's first skip, and stops a stalled run."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._announced: Set[str] = set()
        self._stalls: Dict[str, Tuple[int, Tally]] = {}
        self.counters: Dict[str, float] = {"skipped_updates": 0}
        self.recent_faults: Dict[str, Fault] = {}

    def restore(self, counters: Mapping[str, float]) -> None:
        """Go on from a checkpoint. What went wrong before it was loaded no longer counts."""
        self.counters.update(counters)
        self._stalls.clear()
        self.recent_faults.clear()

    def announce(self, policy_id: str, fault: Fault) -> None:
        if policy_id not in self._announced:
            self._announced.add(policy_id)
            logger.warning(
                "Skipped an update of policy %r: %s\nFurther skips are counted in "
                "result['safe_rllib']['skipped_updates'], and stop the run if they persist.",
                policy_id,
                fault.description,
            )

    def review(self, tallies: Mapping[str, Tally]) -> None:
        """Take in one round's tallies, by policy. Raises `TrainingError` if the run must stop."""
        self.counters["skipped_updates"] += sum(tally.skips for tally in tallies.values())
        reasons = [self._reason_to_stop(policy_id, tally) for policy_id, tally in tallies.items()]
        if any(reasons):
            raise TrainingError("\n\n".join(filter(None, reasons)))

    def _reason_to_stop(self, policy_id: str, tally: Tally) -> Optional[str]:
        rounds, stall = self._stalls.pop(policy_id, (0, Tally()))
        if tally.fault is None:
            self.recent_faults.pop(policy_id, None)
            return None
        # Later rounds show the consequences of a fault as well, so the first certain cause stands.
        fault = stall.fault if stall.fault and stall.fault.is_certain else tally.fault
        self.recent_faults[policy_id] = fault
        if self._options.strict:
            return (
                f"Stopped at a bad update of policy {policy_id!r}, since strict=True: {fault.description}\n"
                "The update was not applied."
            )
        self.announce(policy_id, fault)
        if not tally.is_stalled:
            return None
        rounds, stall = rounds + 1, Tally(stall.updates + tally.updates, stall.skips + tally.skips, fault)
        self._stalls[policy_id] = rounds, stall
        if rounds < self._options.patience or stall.skips < _FEWEST_SKIPS_TO_STOP:
            return None
        return (
            f"Policy {policy_id!r} has stopped learning. {stall.skips} of its last {stall.updates} updates "
            f"were skipped: {fault.description}\nNo bad update was applied, so the weights are the last "
            "good ones and can be saved."
        )
