"""With `on_divergence="rewind"`, takes a diverged run back to earlier weights and lowers its learning rate.

Symptom: after a spike, every update is skipped, or the weights are finite but useless.
Cause: the updates that did the harm were sound, so going back one step is too little.
"""

import logging
from typing import Any, Callable, List

from safe_rllib.core import releases, remote
from safe_rllib.core.errors import StallError
from safe_rllib.core.ledger import ledger_of
from safe_rllib.core.patcher import Args, Kwargs, Original
from safe_rllib.core.shim import Shim, Target, for_algorithms
from safe_rllib.shims.updates import _snapshots

logger = logging.getLogger("safe_rllib")

_SAVED_AT = "_safe_rllib_saved_at"
_ITERATIONS_BETWEEN_COPIES = 5
_MOST_REWINDS = 3
_SLOWDOWN = 10


def _train(wrapped: Original, algorithm: Any, args: Args, kwargs: Kwargs) -> Any:
    if ledger_of(algorithm).options.on_divergence != "rewind":
        return wrapped(*args, **kwargs)
    judge = ledger_of(algorithm).judge
    judge.counters.setdefault("rewinds", 0)
    saved_at: List[int] = vars(algorithm).setdefault(_SAVED_AT, [])
    is_due = not saved_at or algorithm.iteration - saved_at[-1] >= _ITERATIONS_BETWEEN_COPIES
    if is_due and not (saved_at and judge.recent_faults):
        _on_each_trainer(algorithm, _snapshots.save)
        saved_at[:] = [*saved_at, algorithm.iteration][-_snapshots.COPIES :]

    while True:
        # The next sample may crash on such weights, so there is no waiting for the skips to persist.
        for fault in list(judge.recent_faults.values()):
            if fault.is_in_weights and judge.counters["rewinds"] < _MOST_REWINDS:
                _rewind(algorithm, fault.description)
                break
        try:
            return wrapped(*args, **kwargs)
        except StallError as error:
            if judge.counters["rewinds"] >= _MOST_REWINDS:
                raise StallError(f"{error}\nRewinding {_MOST_REWINDS} times has not helped.") from error
            _rewind(algorithm, str(error))


def _load_checkpoint(wrapped: Original, algorithm: Any, args: Args, kwargs: Kwargs) -> None:
    """The copies belong to the run that the checkpoint replaces."""
    wrapped(*args, **kwargs)
    if vars(algorithm).pop(_SAVED_AT, None):
        _on_each_trainer(algorithm, _snapshots.forget)


def _rewind(algorithm: Any, reason: str) -> None:
    judge, saved_at = ledger_of(algorithm).judge, vars(algorithm)[_SAVED_AT]
    _on_each_trainer(algorithm, lambda trainer: _snapshots.rewind(trainer, 1 / _SLOWDOWN))
    releases.sync_weights(algorithm)
    judge.restore({"rewinds": judge.counters["rewinds"] + 1})
    logger.warning(
        "Rewound to the weights of iteration %d and divided the learning rate by %d (%d of at most %d): %s",
        *(saved_at[0], _SLOWDOWN, judge.counters["rewinds"], _MOST_REWINDS, reason),
    )
    del saved_at[1:]


def _on_each_trainer(algorithm: Any, action: Callable[[Any], None]) -> None:
    def visit(host: Any) -> None:
        for trainer in releases.loaded_policies(host).values() if "policy_map" in vars(host) else [host]:
            action(trainer)

    actors = releases.remote_learners(algorithm)
    if actors:
        remote.visit(actors, visit, needs_all=True)
    else:
        visit((releases.local_learners(algorithm) or releases.local_workers(algorithm))[0])


SHIM = Shim(
    name="rewind",
    summary="With on_divergence='rewind', goes back to earlier weights and lowers the learning rate.",
    targets=(
        Target("ray.tune.trainable.trainable:Trainable.train", for_algorithms(_train)),
        Target("ray.rllib.algorithms.algorithm:Algorithm.__setstate__", _load_checkpoint),
        Target("ray.rllib.algorithms.algorithm:Algorithm.set_state", _load_checkpoint, since=(2, 33)),
    ),
)
