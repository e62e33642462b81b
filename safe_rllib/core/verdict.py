"""Decides which faults are rare enough to contain, and which must stop the run."""

import logging
import math
from dataclasses import dataclass
from typing import Dict, List, Mapping, NamedTuple, Optional, Set, Tuple

from safe_rllib.core.errors import SamplingError, StallError, TrainingError
from safe_rllib.core.options import Options

logger = logging.getLogger("safe_rllib")

# A handful of skips in iterations of one or two updates is no pattern yet.
_FEWEST_SKIPS_TO_STOP = 20

# Bad env steps may come at this rate for ever, and exceed it by this many before the run stops.
_BAD_STEP_RATE = 0.01
BAD_STEP_ALLOWANCE = 20


class Fault(NamedTuple):
    """Why an update was skipped."""

    description: str  # What happened, the likely cause and the next step.
    rank: int  # Of several faults in one round, the lowest is nearest to the root.
    is_certain: bool
    is_in_weights: bool = False  # The network itself is spoiled, so new data will not help.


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


@dataclass
class EnvTally:
    steps: int = 0
    bad_steps: int = 0
    first_bad: Optional[str] = None

    def add(self, other: "EnvTally") -> None:
        self.steps += other.steps
        self.bad_steps += other.bad_steps
        self.first_bad = self.first_bad or other.first_bad


@dataclass
class Episode:
    length: int = 0
    total_reward: float = 0.0


class Judge:
    """Keeps one algorithm's counters, warns once of each kind of fault, and stops one that persists."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._announced: Set[str] = set()
        self._stalls: Dict[str, Tuple[int, Tally]] = {}
        self.counters: Dict[str, float] = {"skipped_updates": 0, "empty_batches": 0, "bad_env_steps": 0}
        self.open_episodes: List[Episode] = []
        self._excess_bad_steps = 0.0
        self.recent_faults: Dict[str, Fault] = {}

    def summary(self) -> Dict[str, float]:
        returns = [episode.total_reward for episode in self.open_episodes]
        return {
            **self.counters,
            "open_episode_return_mean": sum(returns) / len(returns) if returns else math.nan,
        }

    def restore(self, counters: Mapping[str, float]) -> None:
        """Go on from earlier weights. What went wrong before they were loaded no longer counts."""
        self.counters.update(counters)
        self._stalls.clear()
        self.recent_faults.clear()

    def say_once(self, topic: str, message: str) -> None:
        if topic not in self._announced:
            self._announced.add(topic)
            logger.warning(message)

    def announce(self, policy_id: str, fault: Fault) -> None:
        self.say_once(
            f"skip in {policy_id}",
            f"Skipped an update of policy {policy_id!r}: {fault.description}\nFurther skips are counted in "
            "result['safe_rllib']['skipped_updates'], and stop the run if they persist.",
        )

    def review_envs(self, tally: EnvTally) -> None:
        """Take in one round's env steps. Raises `SamplingError` if too many were bad."""
        self.counters["bad_env_steps"] += tally.bad_steps
        excess = self._excess_bad_steps + tally.bad_steps - _BAD_STEP_RATE * tally.steps
        self._excess_bad_steps = min(max(excess, 0), BAD_STEP_ALLOWANCE)
        if not tally.bad_steps:
            return
        if self._options.strict:
            raise SamplingError(f"Stopped at a bad env step, since strict=True: {tally.first_bad}")
        if excess > BAD_STEP_ALLOWANCE:
            raise SamplingError(
                f"More than {_BAD_STEP_RATE:.0%} of env steps hold NaN or infinity, "
                f"lately {tally.bad_steps} of {tally.steps}. The first of these: {tally.first_bad}"
            )
        self.say_once(
            "bad env step",
            f"Ended an episode at its last good step: {tally.first_bad}\nFurther bad steps are counted in "
            f"result['safe_rllib']['bad_env_steps'], and stop the run if over {_BAD_STEP_RATE:.0%}.",
        )

    def review(self, tallies: Mapping[str, Tally]) -> None:
        """Take in one round's tallies, by policy. Raises `TrainingError` if the run must stop."""
        self.counters["skipped_updates"] += sum(tally.skips for tally in tallies.values())
        reasons = [self._reason_to_stop(policy_id, tally) for policy_id, tally in tallies.items()]
        if any(reasons):
            raise (TrainingError if self._options.strict else StallError)("\n\n".join(filter(None, reasons)))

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
