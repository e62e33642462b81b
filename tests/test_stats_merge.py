import copy
from collections import namedtuple

import numpy as np
import pytest
import tree
from hypothesis import given
from hypothesis import strategies as st
from ray.rllib.algorithms.callbacks import DefaultCallbacks
from ray.rllib.utils.metrics.learner_info import LearnerInfoBuilder

from safe_rllib import safe_config, uninstall
from safe_rllib.demo.toy import RAY

import lab

pytestmark = pytest.mark.torch_only

Pair = namedtuple("Pair", "low high")


def finalize(results, towers=1):
    builder = LearnerInfoBuilder(num_devices=towers)
    for result in results:
        builder.add_learn_on_batch_results(copy.deepcopy(result))
    return builder.finalize()["default_policy"]


def assert_same(actual, expected):
    tree.assert_same_structure(actual, expected)
    for left, right in zip(tree.flatten(actual), tree.flatten(expected)):
        np.testing.assert_array_equal(left, right)
        assert np.shape(left) == np.shape(right)


def arrays(shape, dtype):
    size = int(np.prod(shape))
    return st.lists(NUMBERS, min_size=size, max_size=size).map(lambda v: np.array(v, dtype).reshape(shape))


# A layout is a strategy for results that all have one structure, which is what stock can merge.
NUMBERS = st.floats(-1e6, 1e6, width=32) | st.sampled_from([np.nan, np.inf])
KEYS = st.sampled_from(["loss", "min_q", "max_q", "kl", "learner_stats", "mean_td_error", "minimum"])
LEAVES = st.sampled_from(
    [
        NUMBERS,
        NUMBERS.map(np.float32),
        st.integers(-100, 100),
        st.booleans(),
        st.none(),
        arrays((), np.float32),
        arrays((3,), np.float32),
        arrays((2, 2), np.float64),
    ]
)
LAYOUTS = st.recursive(
    LEAVES,
    lambda inner: (
        st.dictionaries(KEYS, inner, max_size=3).map(st.fixed_dictionaries)
        | st.lists(inner, max_size=2).map(lambda items: st.tuples(*items))
        | st.lists(inner, max_size=2).map(lambda items: st.tuples(*items).map(list))
    ),
    max_leaves=6,
)
TD_ERRORS = st.integers(0, 3).flatmap(lambda rows: arrays((rows,), np.float32))
RESULTS = st.dictionaries(KEYS, LAYOUTS, max_size=4).flatmap(
    lambda layout: st.lists(st.fixed_dictionaries({**layout, "td_error": TD_ERRORS}), min_size=1, max_size=9)
)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@given(RESULTS, st.booleans())
def test_equals_stock_wherever_stock_is_right(results, as_towers):
    towers = len(results) if as_towers else 1
    if as_towers:
        results = [{**{f"tower_{n}": result for n, result in enumerate(results)}, "shared": 1.0}] * 2
    uninstall()
    stock = finalize(results, towers)
    safe_config()
    assert_same(finalize(results, towers), stock)


@given(st.lists(st.dictionaries(KEYS, st.none() | st.integers(1, 9)), min_size=1, max_size=8))
def test_each_key_is_reduced_over_the_results_that_have_it(results):
    safe_config()
    merged = finalize(results)
    assert set(merged) == {key for result in results for key in result}
    for key, value in merged.items():
        present = [result[key] for result in results if result.get(key) is not None]
        reduce = {"min_q": min, "max_q": max}.get(key, np.mean)
        assert value == (reduce(present) if present else None)


def errors(*values):
    return np.array(values, float)


@pytest.mark.parametrize(
    ("results", "expected"),
    [
        ([{"grad_gnorm": 4.0}, {}], {"grad_gnorm": 4.0}),
        ([{}, {"late": 2.0}], {"late": 2.0}),
        ([{"x": None}, {"x": 3.0}], {"x": 3.0}),
        ([{"x": 3.0}, {"x": None}], {"x": 3.0}),
        ([{"x": {"y": 1.0}}, {"x": None}], {"x": {"y": 1.0}}),
        ([{"phase": "warm-up"}, {"phase": "main"}], {"phase": "main"}),
        ([{"x": 2.0}, {"x": "n/a"}, {"x": 4.0}], {"x": 3.0}),
        ([{"x": errors(1, 2, 3)}, {"x": errors(6)}], {"x": 3.0}),
        ([{"max_x": errors(1, 7)}, {"max_x": errors()}], {"max_x": 7.0}),
        ([{"x": [1.0]}, {"x": [3.0, 5.0]}], {"x": [2.0, 5.0]}),
        ([{"x": Pair(1.0, None)}, {"x": Pair(3.0, 4.0)}], {"x": Pair(2.0, 4.0)}),
        ([{"td_error": 1.0}, {"td_error": 2.0}], {"td_error": errors(1, 2)}),
        ([{"td_error": [1.0, 2.0]}, {"td_error": [3.0]}], {"td_error": errors(1, 2, 3)}),
        ([{"td_error": errors(1)}, {"td_error": None}, {}], {"td_error": errors(1)}),
        (
            [{"q": {"td_error": errors(1, 2)}}, {"q": {"td_error": errors(3)}}],
            {"q": {"td_error": errors(1, 2, 3)}},
        ),
        ([{"tower_0": {"a": 1.0}, "tower_1": {"a": 3.0, "b": 5.0}}], {"a": 2.0, "b": 5.0}),
    ],
)
def test_results_that_stock_gets_wrong(results, expected):
    with pytest.raises((AssertionError, KeyError, TypeError, ValueError)):
        assert_same(finalize(results, towers=2), expected)
    safe_config()
    assert_same(finalize(results, towers=2), expected)


def test_sacs_second_td_error_stays_a_mean():
    results = [{"td_error": errors(n, 2), "learner_stats": {"td_error": errors(n, 2)}} for n in (0, 4)]
    stock = finalize(results)
    safe_config()
    assert_same(finalize(results), stock)


@pytest.mark.skipif(not (2, 4) <= RAY < (2, 21), reason="only these releases have the twins")
@lab.proves("stats_merge")
def test_twins_on_the_new_stack():
    from ray.rllib.core.learner.reduce_result_dict_fn import _reduce_mean_results

    every = "__all_modules__" if RAY >= (2, 20) else "__all__"
    module = {(2, 4): "impala_base_learner"}.get(RAY, "impala_learner" if RAY < (2, 10) else "impala")
    impala = __import__(f"ray.rllib.algorithms.impala.{module}", fromlist=["_"])._reduce_impala_results
    steps = {"num_agent_steps_trained": 10, "num_env_steps_trained": 5}
    results = [
        {every: dict(steps), "m": {"loss": 1.0, "rare": 7.0}},
        {every: dict(steps), "m": {"loss": 2.0}},
    ]
    for reduce in (_reduce_mean_results, impala):
        with pytest.raises(ValueError):
            reduce(results)
    safe_config()
    assert _reduce_mean_results(results) == {every: steps, "m": {"loss": 1.5, "rare": 7.0}}
    assert impala(results) == {
        every: {k: 2 * v for k, v in steps.items()},
        "m": {"loss": 1.5, "rare": 7.0},
    }


class ReportsOnce(DefaultCallbacks):
    def on_learn_on_batch(self, *, policy, result, **_):
        if not hasattr(policy, "has_reported"):
            policy.has_reported = result["first_only"] = 3.0


@lab.proves("stats_merge")
def test_training_survives_a_key_that_vanishes(build):
    config = lab.config(callbacks_class=ReportsOnce)
    with pytest.raises(ValueError, match=r"Could not find key 'first_only' in some `?input_trees"):
        build(config).train()
    result = build(safe_config(config)).train()
    assert result["info"]["learner"]["default_policy"]["custom_metrics"] == {"first_only": 3.0}
