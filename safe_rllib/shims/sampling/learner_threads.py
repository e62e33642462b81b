"""Stops APPO and IMPALA with the real error when a learner thread dies.

Symptom: `train()` blocks for ever, or says "The learner thread died while training!" and not why.
Cause: the thread's exception goes only to stderr, while the others wait for it to take their batches.
Upstream: https://github.com/ray-project/ray/blob/master/rllib/algorithms/impala/impala_learner.py
"""

import contextlib
import queue
import time
import traceback
from typing import Any

from safe_rllib.core import releases
from safe_rllib.core.errors import TrainingError
from safe_rllib.core.ledger import ledger_of
from safe_rllib.core.patcher import Args, Kwargs, Original
from safe_rllib.core.shim import Shim, Target

_SECONDS_TO_STAND_IN = 600


def _run(wrapped: Original, thread: Any, args: Args, kwargs: Kwargs) -> None:
    try:
        wrapped(*args, **kwargs)
    except Exception as error:  # noqa: BLE001 - it is raised in the algorithm's thread.
        failure = TrainingError(
            f"The learner thread has died, so nothing is being trained:\n{traceback.format_exc()}"
        )
        if isinstance(error, queue.Empty):
            failure = TrainingError(
                "The learner thread has died, because no batch came within learner_queue_timeout. Raise that "
                "setting if the workers are slow, or if there are long pauses between calls of train()."
            )
        failure.__cause__ = error
        consumer = vars(thread).get("multi_gpu_learner_thread", thread)  # If `thread` only loads batches.
        _stand_in(consumer, failure)


def _stand_in(thread: Any, failure: TrainingError) -> None:
    """Keep reporting `failure`, and discard batches so that whoever waits for the thread sees it."""
    owner = releases.served_by(thread)
    parts = {**vars(owner), **vars(thread)}
    inbox, done = parts.get("inqueue", parts.get("_in_queue")), parts.get("_agg_event")
    ledger_of(owner).failure = failure
    if releases.config_of(owner).get("_disable_execution_plan_api") is False:
        return  # An execution plan never blocks on the thread, but goes on for as long as it is alive.
    deadline = time.monotonic() + _SECONDS_TO_STAND_IN
    while not thread.stopped and time.monotonic() < deadline:
        ledger_of(owner).failure = failure
        with contextlib.suppress(queue.Empty):
            while isinstance(inbox, queue.Queue):
                inbox.get_nowait()
        if done is not None:
            done.set()
        time.sleep(0.05)


def _between_steps(wrapped: Original, iteration: Any, args: Args, kwargs: Kwargs) -> Any:
    """A remote Learner's failure is raised at the end of the iteration, and a local one here."""
    failure = ledger_of(iteration.algo).failure
    if isinstance(failure, TrainingError):
        raise failure
    return wrapped(*args, **kwargs)


SHIM = Shim(
    name="learner_threads",
    summary="Stops APPO and IMPALA with the real error when a learner thread dies.",
    targets=(
        Target("ray.rllib.execution.learner_thread:LearnerThread.run", _run),
        Target("ray.rllib.execution.multi_gpu_learner_thread:_MultiGPULoaderThread.run", _run),
        Target("ray.rllib.algorithms.impala.impala_learner:_LearnerThread.run", _run, since=(2, 31)),
        Target("ray.rllib.algorithms.algorithm:TrainIterCtx.should_stop", _between_steps),
    ),
)
