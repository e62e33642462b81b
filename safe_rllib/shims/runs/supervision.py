"""Gathers what the guards recorded, reports it in `result["safe_rllib"]`, and stops a stalled run.

Symptom: a run in which every update is dropped looks healthy, and learns nothing.
Cause: guards act in threads and processes that cannot stop the run. The algorithm's own step can.
"""

import logging
import threading
from collections import defaultdict
from typing import Any, DefaultDict, Dict, Optional

from safe_rllib.core import carrier, options, releases
from safe_rllib.core.errors import InstallError, TrainingError
from safe_rllib.core.ledger import Ledger, assign, in_this_thread
from safe_rllib.core.patcher import Args, Kwargs, Original, intercept
from safe_rllib.core.remote import Roll
from safe_rllib.core.shim import Shim, Target
from safe_rllib.core.verdict import Tally

logger = logging.getLogger("safe_rllib")

KEY = "safe_rllib"
_RUN = "_safe_rllib_run"

_SECONDS_FOR_IDLE_ACTORS = 60.0
# The Learners of APPO and IMPALA are never idle, and waiting for them would starve them of batches.
_SECONDS_FOR_BUSY_ACTORS = 0.05


class Run:
    """The supervisor of one algorithm. It holds no reference to the algorithm, which owns it."""

    def __init__(self, config: Any) -> None:
        chosen = {**options.defaults, **carrier.read(config)}
        self.ledger = Ledger(options.resolve(chosen))
        self._roll = Roll(carrier.encode(chosen))

    def check_actors(self, algorithm: Any) -> None:
        actors = {*releases.remote_workers(algorithm), *releases.remote_learners(algorithm)}
        self._roll.call(list(actors), _SECONDS_FOR_IDLE_ACTORS)

    def enlist(self, algorithm: Any) -> None:
        """Have everything that learns in this process record in our ledger, from whichever thread."""
        self.ledger.collect_from(threading.get_ident())
        threads = [part for part in vars(algorithm).values() if isinstance(part, threading.Thread)]
        for owner in (algorithm, *threads, *releases.local_learners(algorithm)):
            assign(owner, self.ledger)
        for worker in releases.local_workers(algorithm):
            for policy_id, policy in releases.loaded_policies(worker).items():
                assign(policy, self.ledger, policy_id)

    def settle(self, algorithm: Any) -> None:
        """Judge the iteration that has just ended."""
        tallies: DefaultDict[str, Tally] = defaultdict(Tally, self.ledger.drain())
        learners = releases.remote_learners(algorithm)
        is_asynchronous = "learner_queue_size" in algorithm.config
        timeout = _SECONDS_FOR_BUSY_ACTORS if is_asynchronous else _SECONDS_FOR_IDLE_ACTORS
        for actor, report in self._roll.call(learners, timeout).items():
            for policy_id, tally in report.items():
                # All Learners skip an update together, but only one of them may hold the bad row.
                tallies[policy_id].add(tally if actor in learners[:1] else Tally(fault=tally.fault))
        self.ledger.judge.review(tallies)

    def explain(self, algorithm: Any, error: Exception) -> None:
        """Raise the real cause, if `error` is how torch reports a network that a known fault has ruined."""
        if "Expected parameter" not in str(error):
            return
        self.settle(algorithm)
        for policy_id, fault in self.ledger.judge.recent_faults.items():
            raise TrainingError(
                f"The outputs of a policy are no longer a valid action distribution. Before that, updates "
                f"of policy {policy_id!r} were skipped: {fault.description}\nNo bad update was applied."
            ) from error


def _run_of(algorithm: Any) -> Optional[Run]:
    """The algorithm's supervisor. One that was built before `safe_config()` gets it now, if it can."""
    if _RUN not in vars(algorithm):
        run = None
        if algorithm.config["framework"] == "torch":
            run = Run(algorithm.config)
            run.check_actors(algorithm)
        else:
            logger.warning("%s is not guarded, because it was built before safe_config().", algorithm)
        vars(algorithm)[_RUN] = run
    return vars(algorithm)[_RUN]  # type: ignore[no-any-return]


def _build(wrapped: Original, algorithm: Any, args: Args, kwargs: Kwargs) -> None:
    run = vars(algorithm)[_RUN] = Run(kwargs["config"])
    with in_this_thread(run.ledger):
        wrapped(*args, **kwargs)
    run.enlist(algorithm)
    try:
        run.check_actors(algorithm)
    except InstallError:
        algorithm.stop()
        raise


def _step(wrapped: Original, algorithm: Any, args: Args, kwargs: Kwargs) -> Any:
    run = _run_of(algorithm)
    if run is None or run.ledger.in_iteration:
        return wrapped(*args, **kwargs)
    run.enlist(algorithm)
    run.ledger.in_iteration = True
    try:
        with in_this_thread(run.ledger):
            result = wrapped(*args, **kwargs)
    except Exception as error:
        run.explain(algorithm, error)
        raise
    finally:
        run.ledger.in_iteration = False
    run.settle(algorithm)
    result[KEY] = dict(run.ledger.judge.counters)
    return result


def _train(wrapped: Original, trainable: Any, args: Args, kwargs: Kwargs) -> Any:
    """Covers the algorithms whose own `step` never calls `Algorithm.step`."""
    from ray.rllib.algorithms.algorithm import Algorithm

    if not isinstance(trainable, Algorithm):
        return wrapped(*args, **kwargs)
    with intercept(trainable, "step", lambda step, _, args, kwargs: _step(step, trainable, args, kwargs)):
        return wrapped(*args, **kwargs)


def _save(wrapped: Original, algorithm: Any, args: Args, kwargs: Kwargs) -> Dict[str, Any]:
    state: Dict[str, Any] = wrapped(*args, **kwargs)
    run = vars(algorithm).get(_RUN)
    if run is not None and kwargs.get("components") is None:
        state[KEY] = dict(run.ledger.judge.counters)
    return state


def _restore(wrapped: Original, algorithm: Any, args: Args, kwargs: Kwargs) -> None:
    wrapped(*args, **kwargs)
    run = _run_of(algorithm)
    if run is not None:
        run.ledger.judge.restore(kwargs["state"].get(KEY, {}))


_ALGORITHM = "ray.rllib.algorithms.algorithm:Algorithm"

SHIM = Shim(
    name="supervision",
    summary="Reports the counters in each result, checks every node, and stops a run that has stalled.",
    required=True,
    targets=(
        Target(f"{_ALGORITHM}.__init__", _build, ("config",)),
        Target(f"{_ALGORITHM}.step", _step),
        Target("ray.tune.trainable.trainable:Trainable.train", _train),
        Target(f"{_ALGORITHM}.__getstate__", _save),
        Target(f"{_ALGORITHM}.__setstate__", _restore, ("state",)),
        Target(f"{_ALGORITHM}.get_state", _save, ("components",), since=(2, 33)),
        Target(f"{_ALGORITHM}.set_state", _restore, ("state",), since=(2, 33)),
    ),
)
