"""When skips stop a run, and what the error blames."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from safe_rllib import SafeRLlibError
from safe_rllib.core.options import Options
from safe_rllib.core.verdict import Fault, Judge, Tally
from safe_rllib.shims.updates._diagnosis import diagnose
from safe_rllib.shims.updates.kl_coeff import should_hold
from safe_rllib.shims.updates.replay_priorities import usable

pytestmark = pytest.mark.torch_only

FAULT = Fault("a fault", rank=0, is_certain=True)


def tally(skips, updates=40, fault=FAULT):
    return Tally(updates, skips, fault if skips else None)


@given(st.lists(st.sampled_from([0, 1, 20, 21, 40]), max_size=20), st.integers(1, 4))
def test_stops_exactly_when_most_updates_are_skipped_for_long_enough(rounds, patience):
    judge, streak = Judge(Options(patience=patience)), 0
    for skips in rounds:
        streak = streak + 1 if skips > 20 else 0
        if streak >= patience:
            with pytest.raises(SafeRLlibError):
                judge.review({"p": tally(skips)})
        else:
            judge.review({"p": tally(skips)})
    assert judge.counters["skipped_updates"] == sum(rounds)


def test_rounds_without_updates_neither_count_nor_forgive():
    judge = Judge(Options(patience=2))
    for tallies in ({"p": tally(40)}, {}, {"other": tally(0)}):
        judge.review(tallies)
    with pytest.raises(SafeRLlibError, match="80 of its last 80"):
        judge.review({"p": tally(40)})


def test_a_few_skips_in_tiny_rounds_are_no_stall():
    judge = Judge(Options())
    for _ in range(19):
        judge.review({"p": tally(1, updates=1)})
    with pytest.raises(SafeRLlibError):
        judge.review({"p": tally(1, updates=1)})


def test_blames_the_first_certain_cause():
    judge = Judge(Options(patience=3))
    judge.review({"p": tally(40, fault=Fault("a guess", 5, False))})
    judge.review({"p": tally(40, fault=Fault("the root", 2, True))})
    with pytest.raises(SafeRLlibError, match="the root"):
        judge.review({"p": tally(40, fault=Fault("a consequence", 0, True))})


def rows(*values):
    return np.array([values], np.float32)


@pytest.mark.parametrize(
    ("batch", "weight", "expected"),
    [
        ({"obs": {"lidar": (rows(0), rows(0, np.nan))}}, 1, "'obs/lidar/1' holds nan at index [0, 1]"),
        ({"rewards": rows(-np.inf), "advantages": rows(np.nan)}, 1, "'rewards' holds -inf"),
        ({"rewards": rows(1e30)}, 1, "'rewards' holds 1e+30"),
        ({"obs": rows(2e4), "rewards": rows(np.nan)}, 1, "'rewards'"),
        ({"obs": rows(2e4)}, 1e5, "huge scale"),
        ({"actions": rows(np.nan), "rewards": rows(np.nan)}, 1e5, "diverged"),
        ({"obs": rows(np.nan)}, np.nan, "diverged"),
        ({"action_dist_inputs": rows(0, -25)}, 1, "log_std has collapsed to -25"),
        ({"action_dist_inputs": rows(0, 25)}, 1, "log_std has grown"),
        ({"advantages": rows(np.nan)}, 1, "'advantages' holds nan"),
        ({"obs": rows(-np.inf)}, 1, "'obs' holds -inf"),
        (
            {"obs": {"action_mask": rows(0, -np.inf)}, "action_dist_inputs": rows(0, 0, -np.inf)},
            1,
            "the loss",
        ),
        ({"obs": np.array([[5000]]), "infos": {"debug": rows(np.nan)}}, 1, "the loss"),
        ({"obs": rows(1).astype(np.float16)}, 1, "the loss"),
    ],
)
def test_diagnosis(batch, weight, expected):
    fault = diagnose([("fine", 1.0), ("w", np.nan)], {"actions": rows(0), **batch}, {"w": rows(weight)})
    assert "parameter 'w' is NaN" in fault.description
    assert expected in fault.description
    assert "Next step" in fault.description


@given(st.lists(st.floats(0, 1e6) | st.sampled_from([np.nan, np.inf, 1e30]), min_size=1))
def test_bad_priorities_sink_to_the_least_good_one(priorities):
    good = [priority for priority in priorities if priority <= 1e6]
    expected = [priority if priority <= 1e6 else min(good) for priority in priorities] if good else []
    assert list(usable(priorities)) == expected


@pytest.mark.parametrize(
    ("skips", "kl", "holds"), [(0, np.inf, False), (1, 0.1, False), (1, np.inf, True), (21, 0.0, True)]
)
def test_kl_coeff_is_held_only_because_of_skips(skips, kl, holds):
    assert should_hold(tally(skips), kl) is holds
