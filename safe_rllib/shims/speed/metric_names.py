"""Remembers the names of the connectors' timers, which pays for the env checks on the new stack.

Symptom: none. The names are the same.
Cause: RLlib works each name out from the connector's class at every env step, with two regular expressions.
Upstream: https://github.com/ray-project/ray/blob/master/rllib/utils/metrics/utils.py
"""

import functools

from safe_rllib.core.patcher import Args, Kwargs, Original
from safe_rllib.core.shim import Shim, Target


@functools.lru_cache(maxsize=256)
def _remembered(to_snake_case: Original, class_name: str) -> str:
    return str(to_snake_case(class_name))


def _name(wrapped: Original, _: None, args: Args, kwargs: Kwargs) -> str:
    return _remembered(wrapped, kwargs["class_name"])


SHIM = Shim(
    name="metric_names",
    summary="Remembers the names of the connectors' timers, which pays for the env checks on the new stack.",
    targets=(Target("ray.rllib.utils.metrics.utils:to_snake_case", _name, ("class_name",), since=(2, 44)),),
)
