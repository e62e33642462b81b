"""Gathers what the guards recorded, reports it in `result["safe_rllib"]`, and stops a stalled run.

Symptom: a run in which every update is dropped looks healthy, and learns nothing.
Cause: guards act in threads and processes that cannot stop the run. The algorithm's own step can.
"""

import itertools
import logging
import threading
import traceback
import weakref
from collections import defaultdict
from typing import Any, DefaultDict, Dict, List, Optional

from safe_rllib.core import carrier, options, releases
from safe_rllib.core.errors import ActionError, InstallError
from safe_rllib.core.ledger import Ledger, assign, in_this_thread
from safe_rllib.core.patcher import Args, Kwargs, Original, intercept
from safe_rllib.core.remote import Roll
from safe_rllib.core.shim import Shim, Target, for_algorithms
from safe_rllib.core.verdict import Episode, Tally

logger = logging.getLogger("safe_rllib")

KEY = "safe_rllib"
_RUN = "_safe_rllib_run"

_SECONDS_FOR_NEW_ACTORS = 60.0
_SECONDS_FOR_IDLE_ACTORS = 5.0
# The actors of APPO and IMPALA are never idle, and waiting for them would starve them of work.
_SECONDS_FOR_BUSY_ACTORS = 0.05

_TORCH_CANNOT_ACT = (
    "Expected parameter",
    "normal expects all elements of std",
    "probability tensor contains",
)


class Run:
    """The supervisor of one algorithm. It holds only a weak reference to the algorithm, which owns it."""

    def __init__(self, config: Any) -> None:
        chosen = {**options.defaults, **carrier.read(config)}
        self.ledger = Ledger(options.resolve(chosen))
        self._roll = Roll(carrier.encode(chosen))
        self._remote_episodes: Dict[Any, List[Episode]] = {}

    def check_actors(self, algorithm: Any) -> None:
        self._roll.call(_actors(algorithm), _SECONDS_FOR_NEW_ACTORS)

    def enlist(self, algorithm: Any) -> None:
        """Have all that samples or learns in this process record in our ledger, from any thread."""
        self.ledger.collect_from(threading.get_ident())
        self.ledger.algorithm = weakref.ref(algorithm)
        threads = [part for part in vars(algorithm).values() if isinstance(part, threading.Thread)]
        workers = releases.local_workers(algorithm)
        groups = (*releases.worker_groups(algorithm), *releases.learner_groups(algorithm))
        for owner in (algorithm, *threads, *groups, *workers, *releases.local_learners(algorithm)):
            assign(owner, self.ledger)
        for worker in workers:
            for policy_id, policy in releases.loaded_policies(worker).items():
                assign(policy, self.ledger, policy_id)

    def settle(self, algorithm: Any) -> None:
        """Judge the iteration that has just ended."""
        actors, judge = _actors(algorithm), self.ledger.judge
        seconds = (
            _SECONDS_FOR_BUSY_ACTORS if releases.is_asynchronous(algorithm) else _SECONDS_FOR_IDLE_ACTORS
        )
        remote = self._roll.call(actors, seconds)
        local = self.ledger.report()

        updates: DefaultDict[str, Tally] = defaultdict(Tally, local.updates)
        envs, followers = local.envs, set(releases.remote_learners(algorithm)[1:])
        for actor, report in remote.items():
            envs.add(report.envs)
            self._remote_episodes[actor] = report.open_episodes
            for policy_id, tally in report.updates.items():
                # All Learners skip an update together, but only one of them may hold the bad row.
                updates[policy_id].add(Tally(fault=tally.fault) if actor in followers else tally)
        self._remote_episodes = {actor: self._remote_episodes.get(actor, []) for actor in actors}
        judge.open_episodes = list(itertools.chain(local.open_episodes, *self._remote_episodes.values()))

        for report in (local, *remote.values()):
            for topic, message in report.remarks.items():
                judge.say_once(topic, message)
        judge.review(updates)
        for report in (local, *remote.values()):
            if report.failure is not None:
                self._blame_earlier_fault(report.failure)
                raise report.failure
        judge.review_envs(envs)

    def explain(self, algorithm: Any, error: Exception) -> None:
        """Raise the real cause, if `error` is that a policy cannot act, or follows another failure."""
        if self.ledger.failure not in (None, error):
            self.settle(algorithm)
        if _cannot_act(error):
            self.settle(algorithm)
            self._blame_earlier_fault(error)
            was_sampling = any(frame.name == "sample" for frame in traceback.extract_tb(error.__traceback__))
            if was_sampling and not isinstance(error, ActionError):
                raise ActionError(
                    f"The model's outputs give no action: {error}\n{ActionError.ADVICE}"
                ) from error

    def _blame_earlier_fault(self, error: Exception) -> None:
        faults = self.ledger.judge.recent_faults
        if faults and _cannot_act(error):
            policy_id, fault = next(iter(faults.items()))
            raise ActionError(
                f"The outputs of a policy no longer give valid actions. Before that, updates of policy "
                f"{policy_id!r} were skipped: {fault.description}\nNo bad update was applied."
            ) from error


def _cannot_act(error: Exception) -> bool:
    return isinstance(error, ActionError) or any(words in str(error) for words in _TORCH_CANNOT_ACT)


def _actors(algorithm: Any) -> List[Any]:
    return list({*releases.remote_workers(algorithm), *releases.remote_learners(algorithm)})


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
    result[KEY] = run.ledger.judge.summary()
    return result


def _train(wrapped: Original, trainable: Any, args: Args, kwargs: Kwargs) -> Any:
    """Covers the algorithms whose own `step` never calls `Algorithm.step`."""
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
        Target("ray.tune.trainable.trainable:Trainable.train", for_algorithms(_train)),
        Target(f"{_ALGORITHM}.__getstate__", _save),
        Target(f"{_ALGORITHM}.__setstate__", _restore, ("state",)),
        Target(f"{_ALGORITHM}.get_state", _save, ("components",), since=(2, 33)),
        Target(f"{_ALGORITHM}.set_state", _restore, ("state",), since=(2, 33)),
    ),
)
