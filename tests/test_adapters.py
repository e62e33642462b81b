"""`adapt_env` by itself, with nothing patched."""

import copy
import pickle

import gym
import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from safe_rllib import SafeRLlibError, adapt_env
from safe_rllib.core import releases
from safe_rllib.envs import protocol, spaces

import old_envs
from lab import Chase, since
from old_envs import LENGTH

pytestmark = pytest.mark.torch_only

FOREIGN = gym if releases.uses_gymnasium() else gymnasium
KINDS = ["Gym21", "Gym23", "NewStepOldReset", "SwallowsItsSeed", "Gym26", "Gymnasium", "OnlyLooksMigrated"]


def episode(env, seed):
    """Through the API that this Ray calls, and no other."""
    if releases.uses_gymnasium():
        observation, info = env.reset(seed=seed, options=None)
        steps = [env.step(1) for _ in range(LENGTH)]
        assert info == {}
    else:
        env.seed(seed)
        observation = env.reset()
        steps = [env.step(1) for _ in range(LENGTH)]
        steps = [(o, r, False, done and info["TimeLimit.truncated"], info) for o, r, done, info in steps]
    assert all(isinstance(step[4], dict) for step in steps)
    return [observation[0], *(step[0][0] for step in steps)], [step[1:4] for step in steps]


@pytest.mark.parametrize("kind", KINDS)
def test_seeded_episode_is_the_originals_and_ends_in_truncation(kind):
    env = adapt_env(getattr(old_envs, kind)())
    for used in (env, pickle.loads(pickle.dumps(env)), copy.deepcopy(env), env):
        observations, rest = episode(used, seed=7)
        assert observations == np.random.RandomState(7).uniform(size=LENGTH + 1).astype(np.float32).tolist()
        assert rest == [(1.0, False, False)] * (LENGTH - 1) + [(1.0, False, True)]


@since(2, 3)
@pytest.mark.parametrize("kind", KINDS)
def test_passes_gymnasiums_own_check(kind):
    from gymnasium.utils.env_checker import check_env

    env = adapt_env(getattr(old_envs, kind)())
    check_env(env, skip_render_check=True)
    assert isinstance(env, gymnasium.Env)


def test_env_that_fits_is_left_as_it_is():
    env = Chase()
    assert adapt_env(env) is env
    env.reset()
    env.step(np.zeros(2))
    assert not {"reset", "step"} & set(vars(env))


def test_attributes_rendering_and_close_reach_the_env():
    env = (old_envs.Gym21 if releases.uses_gymnasium() else old_envs.Gymnasium)()
    adapted = adapt_env(env, render_mode="ansi")
    adapted.difficulty += 1
    adapted.close()
    assert (env.difficulty, env.is_closed, adapted.render()) == (2, True, "ansi")


@since(2, 3)
@pytest.mark.parametrize("kind", ["Gym21", "Gym26"])
def test_env_inside_the_wrappers_of_make(kind):
    gym.register(f"Wrapped{kind}-v0", entry_point=getattr(old_envs, kind), max_episode_steps=LENGTH + 9)
    assert episode(adapt_env(gym.make(f"Wrapped{kind}-v0")), 7) == episode(adapt_env(old_envs.Gym21()), 7)


@pytest.mark.parametrize("thing", ["CartPole-v1", old_envs.Gym21, None])
def test_what_is_no_env_is_refused(thing):
    with pytest.raises(SafeRLlibError, match="takes an env object"):
        adapt_env(thing)


def test_space_with_no_equal_is_named():
    env = old_envs.Gym21()
    env.observation_space = type("Odd", (FOREIGN.Space,), {})()
    with pytest.raises(SafeRLlibError, match=r"Odd.*has no equal"):
        adapt_env(env)


def test_pair_of_a_tuple_space_is_not_taken_for_observation_and_info():
    space = gym.spaces.Tuple([gym.spaces.Discrete(2), gym.spaces.Dict(a=gym.spaces.Discrete(2))])
    assert protocol.with_info((1, {"a": 0}), space) == ((1, {"a": 0}), {})
    assert protocol.with_info(((1, {"a": 0}), {}), space) == ((1, {"a": 0}), {})


LEAVES = st.one_of(
    st.tuples(
        st.just("Discrete"), st.fixed_dictionaries({"n": st.integers(1, 5), "start": st.integers(-3, 3)})
    ),
    st.tuples(st.just("MultiBinary"), st.fixed_dictionaries({"n": st.integers(1, 3)})),
    st.tuples(
        st.just("MultiDiscrete"), st.fixed_dictionaries({"nvec": st.lists(st.integers(1, 3), min_size=1)})
    ),
    st.tuples(
        st.just("Box"),
        st.fixed_dictionaries(
            {
                "low": st.integers(0, 2),
                "high": st.integers(3, 9),
                "shape": st.sampled_from([(1,), (2, 3)]),
                "dtype": st.sampled_from(["float32", "float64", "uint8"]),
            }
        ),
    ),
)
PLANS = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3) | st.dictionaries(st.sampled_from("cab"), inner, min_size=1)
    ),
    max_leaves=6,
)


def space_of(plan, library):
    if isinstance(plan, dict):
        return library.spaces.Dict([(key, space_of(part, library)) for key, part in plan.items()])
    if isinstance(plan, list):
        return library.spaces.Tuple([space_of(part, library) for part in plan])
    return getattr(library.spaces, plan[0])(**plan[1])


@given(PLANS, st.permutations([gym, gymnasium]))
def test_spaces_convert_exactly(plan, libraries):
    source, target = libraries
    converted, expected = spaces.convert(space_of(plan, source), target), space_of(plan, target)
    assert (converted, repr(converted)) == (expected, repr(expected))
    assert spaces.convert(converted, target) is converted


@given(PLANS)
def test_actions_of_a_zero_based_space_come_back_in_range(plan):
    space = space_of(plan, gymnasium)
    shown = spaces.zero_based(space, gymnasium)
    shown.seed(0)
    assert "start" not in repr(shown)
    assert space.contains(spaces.shift_back(shown.sample(), shown))
