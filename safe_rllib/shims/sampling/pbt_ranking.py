"""Keeps Population Based Training from ranking a trial whose score is NaN.

Symptom: good trials are overwritten with the weights of one in which no episode has ended yet.
Cause: NaN compares as neither less nor greater, so sorting can leave it in first place.
Upstream: https://github.com/ray-project/ray/blob/master/python/ray/tune/schedulers/pbt.py
"""

import math
from typing import Any

from safe_rllib.core.patcher import Args, Kwargs, Original, View
from safe_rllib.core.shim import Shim, Target


def _quantiles(wrapped: Any, scheduler: Any, args: Args, kwargs: Kwargs) -> Any:
    scored = {
        trial: state
        for trial, state in scheduler._trial_state.items()
        if not math.isnan(state.last_score or 0)
    }
    original: Original = wrapped.__func__
    return original(View(scheduler, _trial_state=scored))


SHIM = Shim(
    name="pbt_ranking",
    summary="Keeps Population Based Training from ranking a trial whose score is NaN.",
    targets=(
        Target("ray.tune.schedulers.pbt:PopulationBasedTraining._quantiles", _quantiles, before=(2, 55)),
    ),
)
