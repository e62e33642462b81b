"""Gives a TensorFlow Learner its gradients.

Symptom: none, but the weights never change.
Cause: RLlib adds up the modules' losses after the tape has stopped recording, so every gradient is `None`.
Upstream: https://github.com/ray-project/ray/blob/ray-2.36.0/rllib/core/learner/tf/tf_learner.py
"""

from typing import Any

from safe_rllib.core.ledger import ledger_of
from safe_rllib.core.patcher import Args, Kwargs, Original
from safe_rllib.core.shim import Shim, Target


class _Total:
    """Passes through `sum` as the very tensor that the tape knows."""

    def __init__(self, loss: Any) -> None:
        self._loss = loss

    def __radd__(self, zero: int) -> Any:
        return self._loss


def _compute_gradients(wrapped: Original, learner: Any, args: Args, kwargs: Kwargs) -> Any:
    ledger_of(learner).remark(
        "total loss", "This Ray's TensorFlow Learner loses its gradients and never learns. That is corrected."
    )
    with kwargs["gradient_tape"]:
        total = sum(kwargs["loss_per_module"].values())
    return wrapped(**{**kwargs, "loss_per_module": {"total": _Total(total)}})


SHIM = Shim(
    name="tf_total_loss",
    summary="Adds up a TensorFlow Learner's losses on its tape, so that it learns.",
    corrects=True,
    targets=(
        Target(
            "ray.rllib.core.learner.tf.tf_learner:TfLearner.compute_gradients",
            _compute_gradients,
            ("loss_per_module", "gradient_tape"),
            since=(2, 36),
            before=(2, 49),
            needs="tensorflow",
        ),
    ),
)
