"""Where guards record what they did, and how a guard finds the ledger of the algorithm that it acts in."""

import contextlib
import threading
from collections import defaultdict
from typing import Any, Callable, DefaultDict, Dict, Iterator, List, NamedTuple, Optional

from safe_rllib.core import carrier, options, releases
from safe_rllib.core.errors import SafeRLlibError
from safe_rllib.core.options import Options
from safe_rllib.core.verdict import BAD_STEP_ALLOWANCE, EnvTally, Episode, Fault, Judge, Tally

_LEDGER = "_safe_rllib_ledger"
_POLICY_ID = "_safe_rllib_policy_id"

# Where no training iteration marks out the rounds, this many updates make one.
_UPDATES_PER_ROUND = 20

_APPLIED = Tally(updates=1)

_lock = threading.Lock()


class Report(NamedTuple):
    """What one process has recorded since its last report."""

    updates: Dict[str, Tally]
    envs: EnvTally
    open_episodes: List[Episode]
    remarks: Dict[str, str]
    failure: Optional[SafeRLlibError]


class Ledger:
    """One algorithm's record in one process.

    An error raised in a learner thread or an actor would hang the run or be swallowed.
    So faults are only recorded there, and judged in the thread that runs the algorithm.
    """

    def __init__(self, options: Options) -> None:
        self.options = options
        self.judge = Judge(options)
        self.lifetime: DefaultDict[str, Tally] = defaultdict(Tally)
        self.in_iteration = False
        self.algorithm: Callable[[], Any] = lambda: None  # A weak reference, in the algorithm's process.
        self.envs = EnvTally()
        self.open_episodes: Dict[Any, Episode] = {}  # Of the worker that samples for training.
        self.failure: Optional[SafeRLlibError] = None
        self._open: DefaultDict[str, Tally] = defaultdict(Tally)
        self._remarks: Dict[str, str] = {}
        self._is_collected = False
        self._collecting_thread: Optional[int] = None

    def collect_from(self, thread: Optional[int]) -> None:
        """Leave verdicts to `thread`, or with `None` to another process."""
        self._is_collected, self._collecting_thread = True, thread

    def applied(self, policy_id: str) -> None:
        self._record(policy_id, _APPLIED)

    def skipped(self, policy_id: str, diagnose: Callable[[], Fault]) -> None:
        """Count a skipped update. `diagnose` is not called once this round's cause is beyond doubt."""
        known = self._open.get(policy_id, Tally()).fault
        fault = known if known and known.rank == 0 else diagnose()
        self._record(policy_id, Tally(updates=1, skips=1, fault=fault))

    def bad_env_step(self, description: str) -> None:
        self.envs.add(EnvTally(bad_steps=1, first_bad=description))
        # A batch of little but bad steps is not worth finishing.
        is_hopeless = self.envs.bad_steps > max(2 * BAD_STEP_ALLOWANCE, self.envs.steps / 2)
        if self._may_raise() and (self.options.strict or is_hopeless or not self.in_iteration):
            envs, self.envs = self.envs, EnvTally()
            self.judge.review_envs(envs)

    def remark(self, topic: str, message: str) -> None:
        """Log `message` in the algorithm's process, once for each topic."""
        if self._may_raise():
            self.judge.say_once(topic, message)
        else:
            self._remarks.setdefault(topic, message)

    def fail(self, error: SafeRLlibError) -> None:
        """Stop the run: at once if this thread can, and otherwise as soon as the algorithm looks."""
        if self._may_raise():
            raise error
        self.failure = self.failure or error

    def report(self) -> Report:
        envs, self.envs = self.envs, EnvTally()
        failure, self.failure = self.failure, None
        remarks, self._remarks = self._remarks, {}
        return Report(self.drain(), envs, list(self.open_episodes.values()), remarks, failure)

    def drain(self) -> Dict[str, Tally]:
        """The updates since the last call, by policy."""
        with _lock:
            tallies, self._open = self._open, defaultdict(Tally)
        return dict(tallies)

    def _may_raise(self) -> bool:
        return not self._is_collected or self._collecting_thread == threading.get_ident()

    def _record(self, policy_id: str, event: Tally) -> None:
        with _lock:
            self.lifetime[policy_id].add(event)
            tally = self._open[policy_id]
            tally.add(event)
        if not self._may_raise():
            return
        if event.fault and self.options.strict:
            self.judge.review(self.drain())
        elif not self.in_iteration:
            if event.fault:
                self.judge.announce(policy_id, event.fault)
            if tally.updates >= _UPDATES_PER_ROUND:
                self.judge.review(self.drain())


def assign(owner: Any, ledger: Ledger, policy_id: Optional[str] = None) -> None:
    """Make `ledger` that of an algorithm, or of one of its parts or threads."""
    vars(owner).update({_LEDGER: ledger, _POLICY_ID: policy_id})


@contextlib.contextmanager
def in_this_thread(ledger: Ledger) -> Iterator[None]:
    """Make `ledger` that of whatever runs in the block and has none of its own."""
    thread = vars(threading.current_thread())
    outer, thread[_LEDGER] = thread.get(_LEDGER), ledger
    try:
        yield
    finally:
        thread[_LEDGER] = outer


def find(owner: Any) -> Optional[Ledger]:
    return getattr(owner, _LEDGER, None) or getattr(threading.current_thread(), _LEDGER, None)


def ledger_of(owner: Any) -> Ledger:
    """The ledger of `owner`'s algorithm. A policy or Learner that stands alone gets its own."""
    ledger = find(owner)
    if ledger is None:
        ledger = Ledger(options_of(owner))
        assign(owner, ledger)
    return ledger


def options_of(owner: Any, config: Any = None) -> Options:
    """`config` is for an owner that is still being built from it."""
    ledger = find(owner)
    return ledger.options if ledger else options.resolve(carrier.read(releases.config_of(owner) or config))


def policy_id_of(policy: Any) -> str:
    return str(getattr(policy, _POLICY_ID, None) or policy.config.get("__policy_id") or "default_policy")
