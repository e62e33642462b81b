"""Keeps a batch with no rows away from the loss.

Symptom: "KeyError: 'obs'", "cannot reshape tensor of 0 elements", or a NaN loss.
Cause: the training operations hand each policy its batch without looking at its length.
Upstream: https://github.com/ray-project/ray/issues/36056
"""

from typing import Any, Callable

from safe_rllib.core.errors import SamplingError
from safe_rllib.core.ledger import ledger_of
from safe_rllib.core.patcher import Args, Kwargs, Original, Wrapper
from safe_rllib.core.shim import Shim, Target

_IN_A_ROW = "_safe_rllib_empty_batches"
_MOST_IN_A_ROW = 20


def without_empty_parts(batch: Any) -> Any:
    """`batch` without the policies that have no rows, which is normal; `None` if nothing is left."""
    parts = getattr(batch, "policy_batches", None)
    if parts is None:
        return batch if len(batch) else None
    filled = {policy_id: part for policy_id, part in parts.items() if len(part)}
    if not filled:
        return None
    return batch if len(filled) == len(parts) else type(batch)(filled, batch.env_steps())


def _must_skip(owner: Any, is_empty: bool) -> bool:
    """Count an empty batch, and stop the run if nothing else comes."""
    in_a_row = vars(owner)[_IN_A_ROW] = vars(owner).get(_IN_A_ROW, 0) + 1 if is_empty else 0
    if is_empty:
        ledger = ledger_of(owner)
        ledger.judge.counters["empty_batches"] += 1
        advice = "Check what a custom training_step, callback or input reader does to the samples."
        if ledger.options.strict or in_a_row >= _MOST_IN_A_ROW:
            ledger.fail(
                SamplingError(f"The last {in_a_row} of the batches to train on had no rows. {advice}")
            )
        ledger.judge.say_once("empty batch", f"Skipped a batch that had no rows. {advice}")
    return is_empty


def _operation(wrapped: Original, _: None, args: Args, kwargs: Kwargs) -> Any:
    batch = without_empty_parts(kwargs["train_batch"])
    return (
        {} if _must_skip(kwargs["algorithm"], batch is None) else wrapped(**{**kwargs, "train_batch": batch})
    )


def _learn_on_batch(wrapped: Original, worker: Any, args: Args, kwargs: Kwargs) -> Any:
    batch = without_empty_parts(kwargs["samples"])
    return {} if _must_skip(worker, batch is None) else wrapped(batch)


def _update_learners(no_results: Callable[[], Any]) -> Wrapper:
    """The whole group skips, since one Learner alone would leave the others waiting."""

    def update(wrapped: Original, group: Any, args: Args, kwargs: Kwargs) -> Any:
        batch, episodes = kwargs["batch"], kwargs.get("episodes")
        if kwargs.get("async_update"):  # Such a call also collects earlier results.
            is_empty = False
        elif hasattr(batch, "policy_batches"):
            kwargs = {**kwargs, "batch": without_empty_parts(batch)}
            is_empty = kwargs["batch"] is None
        else:
            is_empty = isinstance(episodes, list) and not any(episodes)  # An episode with no steps is false.
        return no_results() if _must_skip(group, is_empty) else wrapped(**kwargs)

    return update


_OPERATIONS = "ray.rllib.execution.train_ops"
_GROUP = "ray.rllib.core.learner.learner_group:LearnerGroup"

SHIM = Shim(
    name="empty_batches",
    summary="Keeps a batch with no rows away from the loss.",
    targets=(
        Target(f"{_OPERATIONS}:train_one_step", _operation, ("algorithm", "train_batch")),
        Target(f"{_OPERATIONS}:multi_gpu_train_one_step", _operation, ("algorithm", "train_batch")),
        Target(
            "ray.rllib.evaluation.rollout_worker:RolloutWorker.learn_on_batch", _learn_on_batch, ("samples",)
        ),
        Target(f"{_GROUP}.update", _update_learners(dict), ("batch",), (2, 4), (2, 10)),
        Target(f"{_GROUP}._update", _update_learners(dict), ("batch",), (2, 10), (2, 44)),
        Target(f"{_GROUP}.update", _update_learners(list), ("batch",), (2, 44)),
    ),
)
