"""Merges learner statistics whose keys, types or shapes differ between minibatches.

Symptom: "Could not find key 'grad_gnorm' in some input_trees", often hours into a run.
Cause: RLlib merges the results with `tree.map_structure`, which needs all to have one structure.
A key that vanishes raises, one that appears late is dropped, and so are the values after a `None`.
Upstream: https://github.com/ray-project/ray/blob/master/rllib/utils/metrics/learner_info.py
"""

from collections.abc import Mapping
from typing import Any, Callable, Dict, List, Sequence, Tuple

import numpy as np
import tree

from safe_rllib.core.patcher import Args, Kwargs, Original
from safe_rllib.core.shim import Shim, Target

Path = Tuple[Any, ...]
Reduce = Callable[[Path, List[Any]], Any]

_STATS, _TD_ERROR = "learner_stats", "td_error"


def merge(results: Sequence[Any], reduce: Reduce, path: Path = ()) -> Any:
    """Take the union of the results' keys, and reduce each over the results that have a value for it.

    `reduce` gets the numbers or arrays at one path. Text has no mean, so the latest stands.
    """
    values = [value for value in results if value is not None]
    if not values:
        return None
    kinds = {type(value): value for value in values}
    if len({_form(value) for value in kinds.values()}) > 1:
        form = min(map(_form, kinds.values()))
        values = [value for value in values if _form(value) == form]

    last = values[-1]
    if isinstance(last, Mapping):
        keys = dict.fromkeys(key for value in values for key in value)
        return {key: merge([value.get(key) for value in values], reduce, (*path, key)) for key in keys}
    if isinstance(last, (list, tuple)) and path[-1:] != (_TD_ERROR,):
        longest = max(values, key=len)
        items = [
            merge([value[index] for value in values if index < len(value)], reduce, (*path, index))
            for index in range(len(longest))
        ]
        return getattr(longest, "_make", type(longest))(items)  # `_make` builds a namedtuple.
    return reduce(path, values) if _holds_numbers(last) else last


def _form(value: Any) -> int:
    """Where one key holds values of several forms, the lowest says most and wins."""
    if isinstance(value, Mapping):
        return 0
    if tree.is_nested(value):
        return 1
    return 2 if _holds_numbers(value) else 3


def _holds_numbers(value: Any) -> bool:
    return np.asarray(value).dtype.kind in "biufc"


def _pooled(values: List[Any]) -> Any:
    """All the numbers in one array. Values of one shape are stacked, so that sums round as in RLlib."""
    if len(_shapes(values)) == 1:
        return np.asarray(values)
    return np.concatenate([np.ravel(value) for value in values])


def _shapes(values: List[Any]) -> Any:
    return {getattr(value, "shape", ()) for value in values}


def merge_policy_results(results: Sequence[Dict[str, Any]]) -> Any:
    """Merge old-stack results by RLlib's rules: `td_error` joined, `min_` and `max_`, else the mean."""
    from ray.rllib.utils.metrics.learner_info import _all_tower_reduce

    def reduce(path: Path, values: List[Any]) -> Any:
        if _TD_ERROR in path and not is_statistic(path, values):
            return _joined(values)
        numbers = _pooled(values)
        return _all_tower_reduce(path, numbers) if numbers.size else np.nan

    def is_statistic(path: Path, values: List[Any]) -> bool:
        """Whether a nested `td_error` is one that RLlib averages today, as it does SAC's second copy."""
        if len(path) == 1 or len(_shapes(values)) > 1:
            return False
        return np.ndim(values[0]) == 0 or (path[0] == _STATS and _TD_ERROR in results[0])

    return merge(results, reduce)


def _joined(errors: List[Any]) -> Any:
    arrays = [np.atleast_1d(error) for error in errors]
    rows_match = len({array.shape[1:] for array in arrays}) == 1
    return np.concatenate(arrays, axis=0 if rows_match else None)


def _finalize(wrapped: Original, builder: Any, args: Args, kwargs: Kwargs) -> Dict[str, Any]:
    by_policy, builder.results_all_towers = builder.results_all_towers, {}
    try:
        info = wrapped(*args, **kwargs)
    finally:
        builder.results_all_towers = by_policy
    return {**info, **{policy_id: merge_policy_results(results) for policy_id, results in by_policy.items()}}


def _add_towers(wrapped: Original, builder: Any, args: Args, kwargs: Kwargs) -> None:
    results = kwargs["results"]
    if "tower_0" in results:
        towers = merge_policy_results([results.pop(f"tower_{n}", None) for n in range(builder.num_devices)])
        merged = {**towers, **results}
        if _STATS in towers and _STATS in results:
            merged[_STATS] = {**towers[_STATS], **results[_STATS]}
        kwargs = {**kwargs, "results": merged}
    wrapped(*args, **kwargs)


def _mean_results(wrapped: Original, _: None, args: Args, kwargs: Kwargs) -> Any:
    return merge(kwargs["results"], lambda _, values: wrapped([_pooled(values)]))


def _impala_results(wrapped: Original, _: None, args: Args, kwargs: Kwargs) -> Any:
    """As `_mean_results`, except for the two step counts, which the original sums."""
    from ray.rllib.utils.metrics import ALL_MODULES

    results, totals = kwargs["results"], ("num_agent_steps_trained", "num_env_steps_trained")
    merged = merge(results, lambda _, values: np.mean(_pooled(values)))
    counts = [{ALL_MODULES: {key: result[ALL_MODULES][key] for key in totals}} for result in results]
    merged[ALL_MODULES].update(wrapped(counts)[ALL_MODULES])
    return merged


_BUILDER = "ray.rllib.utils.metrics.learner_info:LearnerInfoBuilder"
_MEAN = "ray.rllib.core.learner.reduce_result_dict_fn:_reduce_mean_results"
_IMPALA = "ray.rllib.algorithms.impala.{}:_reduce_impala_results"

SHIM = Shim(
    name="stats_merge",
    summary="Merges learner statistics whose keys, types or shapes differ between minibatches.",
    targets=(
        Target(f"{_BUILDER}.finalize", _finalize),
        Target(f"{_BUILDER}.add_learn_on_batch_results", _add_towers, ("results",)),
        Target(_MEAN, _mean_results, ("results",), since=(2, 4), before=(2, 21)),
        Target(_IMPALA.format("impala_base_learner"), _impala_results, ("results",), (2, 4), (2, 5)),
        Target(_IMPALA.format("impala_learner"), _impala_results, ("results",), (2, 5), (2, 10)),
        Target(_IMPALA.format("impala"), _impala_results, ("results",), (2, 10), (2, 21)),
    ),
)
