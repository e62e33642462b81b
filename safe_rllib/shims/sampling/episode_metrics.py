"""Keeps the episode statistics in every result, and explains why they are NaN before an episode has ended.

Symptom: `episode_reward_mean` is NaN; on the new stack the key is missing, which aborts Tune's `metric=`,
or falls back to NaN in each iteration in which no episode ends.
Cause: episodes outlast an iteration, and the statistics cover only those that have ended.
Upstream: https://github.com/ray-project/ray/blob/master/rllib/env/single_agent_env_runner.py
"""

import math
from typing import Any, Dict

from safe_rllib.core import releases
from safe_rllib.core.ledger import ledger_of
from safe_rllib.core.patcher import Args, Kwargs, Original
from safe_rllib.core.shim import Shim, Target

_LATEST = "_safe_rllib_episode_metrics"
_KEYS = tuple(f"episode_{what}_{how}" for what in ("return", "len") for how in ("mean", "min", "max"))


def carry_forward(metrics: Dict[str, Any], latest: Dict[str, Any]) -> None:
    """Fill the gaps in `metrics` from `latest`, which keeps the values of the last episodes that ended."""
    has_news = metrics.get("num_episodes", 0) > 0
    for key in _KEYS:
        if key in metrics and (has_news or not math.isnan(metrics[key])):
            latest[key] = metrics[key]
        else:
            metrics[key] = latest.get(key, math.nan)


def _log_result(wrapped: Original, algorithm: Any, args: Args, kwargs: Kwargs) -> Any:
    result, judge = kwargs["result"], ledger_of(algorithm).judge
    key = releases.episode_results_key()
    metrics = result.get(key, result)
    if releases.logs_episodes_by_window(algorithm):
        metrics = result[key] = dict(result.get(key, {}))
        carry_forward(metrics, vars(algorithm).setdefault(_LATEST, {}))
    length = max((episode.length for episode in judge.open_episodes), default=0)
    if length and math.isnan(metrics.get("episode_len_mean", 0)):
        judge.say_once(
            "no episode yet",
            f"No episode has ended yet, so the mean return is NaN. The longest has {length} steps so far; "
            "result['safe_rllib']['open_episode_return_mean'] shows how they are doing.",
        )
    return wrapped(*args, **kwargs)


SHIM = Shim(
    name="episode_metrics",
    summary="Keeps the episode statistics in every result, and explains them while they are NaN.",
    targets=(Target("ray.rllib.algorithms.algorithm:Algorithm.log_result", _log_result, ("result",)),),
)
