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


def _skip_if_empty(parameter: str, owner_of: Callable[[Any, Kwargs], Any]) -> Wrapper:
    def train(wrapped: Original, instance: Any, args: Args, kwargs: Kwargs) -> Any:
        batch, owner = without_empty_parts(kwargs[parameter]), owner_of(instance, kwargs)
        in_a_row = vars(owner)[_IN_A_ROW] = 0 if batch is not None else vars(owner).get(_IN_A_ROW, 0) + 1
        if batch is not None:
            return wrapped(**{**kwargs, parameter: batch})
        ledger = ledger_of(owner)
        ledger.judge.counters["empty_batches"] += 1
        advice = "Check what a custom training_step, callback or input reader does to the samples."
        if ledger.options.strict or in_a_row >= _MOST_IN_A_ROW:
            ledger.fail(
                SamplingError(f"The last {in_a_row} of the batches to train on had no rows. {advice}")
            )
        ledger.judge.say_once("empty batch", f"Skipped a batch that had no rows. {advice}")
        return {}

    return train


_OPERATION = _skip_if_empty("train_batch", lambda _, kwargs: kwargs["algorithm"])
_WORKER = _skip_if_empty("samples", lambda worker, _: worker)

SHIM = Shim(
    name="empty_batches",
    summary="Keeps a batch with no rows away from the loss.",
    targets=(
        Target("ray.rllib.execution.train_ops:train_one_step", _OPERATION, ("algorithm", "train_batch")),
        Target(
            "ray.rllib.execution.train_ops:multi_gpu_train_one_step", _OPERATION, ("algorithm", "train_batch")
        ),
        Target("ray.rllib.evaluation.rollout_worker:RolloutWorker.learn_on_batch", _WORKER, ("samples",)),
    ),
)
