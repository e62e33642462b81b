"""Trains a recurrent policy that has fewer rows than one minibatch. This corrects RLlib's result.

Symptom: with `simple_optimizer`, a recurrent policy that acts seldom is never trained, and nothing says so.
Cause: only full minibatches are cut from a batch of sequences.
Upstream: https://github.com/ray-project/ray/blob/master/rllib/utils/sgd.py
"""

from typing import Any

from safe_rllib.core.ledger import find
from safe_rllib.core.patcher import Args, Kwargs, Original
from safe_rllib.core.shim import Shim, Target


def _minibatches(wrapped: Original, _: None, args: Args, kwargs: Kwargs) -> Any:
    samples, size = kwargs["samples"], kwargs["sgd_minibatch_size"]
    rows = (
        sum(dict.get(samples, "seq_lens", ())) if isinstance(samples, dict) and "seq_lens" in samples else 0
    )
    if not size or not 0 < rows < size:
        return wrapped(**kwargs)
    ledger = find(None)
    if ledger is not None:
        ledger.judge.say_once(
            "short batch",
            f"A recurrent policy has {rows} rows, fewer than a minibatch of {size}. It is trained on them, "
            "where stock RLlib would drop them.",
        )
    # A copy, since training pads in place.
    return wrapped(**{**kwargs, "samples": samples.copy(), "sgd_minibatch_size": None})


SHIM = Shim(
    name="short_batches",
    summary="Trains a recurrent policy that has fewer rows than one minibatch.",
    corrects=True,
    targets=(Target("ray.rllib.utils.sgd:minibatches", _minibatches, ("samples", "sgd_minibatch_size")),),
)
