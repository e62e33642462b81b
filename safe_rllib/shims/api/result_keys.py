"""Puts the common keys of a result under both their old and their new names.

Symptom: Tune's `stop={"episode_reward_mean": ...}` or `{"timesteps_total": ...}` never fires, or a script
raises `KeyError: 'env_runners'`.
Cause: Ray moved and renamed these between 2.20 and 2.24, and again with the new API stack.
Upstream: https://github.com/ray-project/ray/blob/master/rllib/utils/metrics/__init__.py
"""

from typing import Any, Dict, Iterable, Sequence

from safe_rllib.core import callers, releases
from safe_rllib.core.patcher import Args, Kwargs, Original
from safe_rllib.core.shim import Shim, Target

Result = Dict[str, Any]

# Each row holds the paths of one value.
_EPISODES = (
    *(
        (
            f"env_runners/episode_return_{how}",
            f"env_runners/episode_reward_{how}",
            f"episode_reward_{how}",
            f"sampler_results/episode_reward_{how}",
        )
        for how in ("mean", "min", "max")
    ),
    ("env_runners/episode_len_mean", "episode_len_mean", "sampler_results/episode_len_mean"),
    ("env_runners/num_episodes", "env_runners/episodes_this_iter", "episodes_this_iter"),
    ("env_runners/module_episode_returns_mean", "env_runners/policy_reward_mean", "policy_reward_mean"),
    ("env_runners/custom_metrics", "custom_metrics"),
    ("env_runners/hist_stats", "hist_stats"),
)
_TOTALS = (
    ("num_env_steps_sampled_lifetime", "timesteps_total", "env_runners/num_env_steps_sampled_lifetime"),
    ("env_runners/num_episodes_lifetime", "episodes_total"),
)
_LEARNER_STATS = {
    **{key: key for key in ("total_loss", "policy_loss", "vf_loss", "vf_explained_var", "entropy")},
    "kl": "mean_kl_loss",
    "cur_kl_coeff": "curr_kl_coeff",
    "cur_lr": "default_optimizer_learning_rate",
}


def fill(result: Result, rows: Iterable[Sequence[Sequence[str]]]) -> None:
    """Give each path of a row that has no value the value of the first that has one."""
    for paths in rows:
        values = [_get(result, path) for path in paths]
        known = next((value for value in values if not _is_blank(value)), None)
        for path, value in zip(paths, values):
            if known is not None and _is_blank(value):
                _set(result, path, known)


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, dict) and not value)


def _get(result: Any, path: Sequence[str]) -> Any:
    for key in path:
        result = result.get(key) if isinstance(result, dict) else None
    return result


def _set(result: Result, path: Sequence[str], value: Any) -> None:
    for key in path[:-1]:  # Copies, since RLlib may keep these dicts for the next iteration.
        result[key] = result = dict(result.get(key) or {})
    result[path[-1]] = value


def _paths(rows: Iterable[Sequence[str]]) -> Iterable[Sequence[Sequence[str]]]:
    return ([path.split("/") for path in row] for row in rows)


def _fill_episodes(result: Result) -> None:
    """Some releases have a third name for the dict that holds these."""
    own = releases.episode_results_key()
    is_third = own not in ("sampler_results", "env_runners")
    if is_third and own in result:
        result["env_runners"] = result[own]
    fill(result, _paths(_EPISODES))
    if is_third and "env_runners" in result:
        result[own] = result["env_runners"]


def _log_result(wrapped: Original, algorithm: Any, args: Args, kwargs: Kwargs) -> Any:
    result = kwargs["result"]
    is_counted = "episodes_this_iter" in result or _get(result, ("env_runners", "num_episodes_lifetime"))
    _fill_episodes(result)
    if not is_counted and "episodes_this_iter" in result:
        # Tune saves this total with a checkpoint, but adds up only a key that it finds at the top level.
        algorithm._episodes_total = (algorithm._episodes_total or 0) + result["episodes_this_iter"]
        result["episodes_total"] = algorithm._episodes_total
    fill(result, _paths(_TOTALS))
    for policy in {*(result.get("learners") or ()), *(_get(result, ("info", "learner")) or ())}:
        old, new = ("info", "learner", policy, "learner_stats"), ("learners", policy)
        fill(result, (((*new, new_key), (*old, old_key)) for old_key, new_key in _LEARNER_STATS.items()))
    if result.get("evaluation"):
        result["evaluation"] = dict(result["evaluation"])
        _fill_episodes(result["evaluation"])
    return wrapped(*args, **kwargs)


def _evaluate(wrapped: Original, algorithm: Any, args: Args, kwargs: Kwargs) -> Any:
    """Early releases return everything under the key "evaluation"."""
    result = wrapped(*args, **kwargs)
    if callers.is_ray() or not isinstance(result, dict):
        return result
    metrics = dict(result.get("evaluation", result))
    _fill_episodes(metrics)
    return {**metrics, "evaluation": metrics}


_ALGORITHM = "ray.rllib.algorithms.algorithm:Algorithm"

SHIM = Shim(
    name="result_keys",
    summary="Puts the common keys of a result under both their old and their new names.",
    targets=(
        Target(f"{_ALGORITHM}.log_result", _log_result, ("result",)),
        Target(f"{_ALGORITHM}.evaluate", _evaluate),
    ),
)
