"""Results that stock RLlib gets wrong without an error."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from safe_rllib import safe_config
from safe_rllib.core import releases
from safe_rllib.core.patcher import attach
from safe_rllib.shims.state import _run_state, value_targets

import lab
from lab import RAY, Chase, each_sampler, since

pytestmark = pytest.mark.torch_only

GAMMA, LAMBDA = 0.9, 0.5


@given(st.lists(st.tuples(st.integers(1, 3), st.booleans()), min_size=1))
def test_appended_rows_are_told_from_terminations(episodes):
    flags = [flag for length, ended in episodes for flag in [*[False] * (length - 1), ended, True]]
    is_added, follows_termination = value_targets.ends(np.array(flags))
    assert (np.flatnonzero(is_added) + 1).tolist() == np.cumsum(
        [length + 1 for length, _ in episodes]
    ).tolist()
    assert follows_termination[is_added].tolist() == [ended for _, ended in episodes]


class EndsEitherWay(Chase):
    def step(self, action):
        observation, reward, is_over, _, info = super().step(action)
        times_out = self.total_steps // 10 % 2 == 0
        return observation, reward, is_over and not times_out, is_over and times_out, info


def textbook(rewards, values):
    advantage, targets = 0.0, []
    for t, reward in reversed(list(enumerate(rewards))):
        advantage = reward + GAMMA * values[t + 1] - values[t] + GAMMA * LAMBDA * advantage
        targets.insert(0, advantage + values[t])
    return targets


@since(2, 40)
def test_value_targets_are_those_of_the_textbook(build):
    def error():
        algorithm = build(lab.config(stack="new", env=EndsEitherWay, gamma=GAMMA, lambda_=LAMBDA))
        learner, episodes = lab.trainer(algorithm), algorithm.env_runner.sample(num_timesteps=45)
        learner.module["default_policy"].compute_values = lambda batch, embeddings=None: batch["obs"][:, 0]
        expected = []
        for episode in episodes:
            values = [float(observation[0]) for observation in episode.get_observations()]
            expected += textbook(
                episode.get_rewards(), [*values[:-1], values[-1] * (not episode.is_terminated)]
            )
        batch = learner._learner_connector(
            rl_module=learner.module, batch={}, episodes=episodes, shared_data={}
        )
        columns = batch["default_policy"]
        return np.abs(columns["value_targets"][columns["loss_mask"]].numpy() - expected).max()

    assert (error() > 0.01) == lab.has_fault("value_targets")
    safe_config()
    assert error() < 1e-5


def record_targets(learner):
    """Make every value 5, and keep the targets that the loss gets."""
    for parameter in learner.module["default_policy"].parameters():
        parameter.data.fill_(5 * (parameter.shape == (1,)))
    learner.seen = set()

    def record(compute_loss, _, args, kwargs):
        batch = kwargs["batch"]
        learner.seen.update(batch["value_targets"][batch["loss_mask"] if RAY >= (2, 36) else ...].tolist())
        return compute_loss(*args, **kwargs)

    attach(learner, "compute_loss_for_module", record)


@since(2, 10)
@pytest.mark.parametrize(
    "learners", [pytest.param(0, marks=lab.proves("value_targets")), pytest.param(1, marks=pytest.mark.slow)]
)
def test_loss_gets_the_right_value_targets_where_every_value_is_5(build, caplog, learners):
    def targets():
        settings = {"gamma": GAMMA, "lambda_": LAMBDA, "minibatch": 100, "epochs": 1, "learners": learners}
        config = lab.config(stack="new", env=EndsEitherWay, fault=lambda _, seen, __: (seen, 1.0), **settings)
        algorithm = build(lab.with_runners(config))
        _run_state._on_learners(algorithm, record_targets)
        algorithm.train()
        [seen] = _run_state._on_learners(algorithm, lambda learner: learner.seen)
        return {round(target, 3) for target in seen}

    expected = {round(target, 3) for last in (0, 5) for target in textbook([1] * 10, [5] * 10 + [last])}
    assert (targets() != expected) == lab.has_fault("value_targets")
    safe_config()
    assert targets() == expected
    assert ("wrong value targets" in caplog.text) == lab.has_fault("value_targets")


@lab.proves("evaluation_filters")
@each_sampler
def test_local_evaluation_uses_the_training_filter(build, stack):
    def count():
        settings = {"observation_filter": "MeanStdFilter"}
        if stack == "new":
            from ray.rllib.connectors.env_to_module import MeanStdFilter

            settings = {"_env_to_module_connector": lambda *_, **__: MeanStdFilter()}
        algorithm = build(lab.config(stack=stack, evaluation_interval=2, evaluation_duration=1, **settings))
        lab.train(algorithm, 2)
        worker = releases.local_workers(algorithm)[1]
        own = (
            worker.filters["default_policy"]
            if stack == "old"
            else worker._env_to_module.connectors[0]._filters[None]
        )
        return (getattr(own, "running_stats", None) or own.rs).n

    assert count() < 50
    safe_config()
    assert count() > 200


@lab.cpu_only("stock RLlib copies the weights")
@lab.proves("weight_snapshots")
def test_weights_snapshot_stays_as_it_was(build):
    def drift():
        algorithm = build(lab.config())
        snapshot = algorithm.get_weights()
        before = lab.flat(snapshot)
        algorithm.train()
        return np.abs(lab.flat(snapshot) - before).max()

    assert drift() > 0
    safe_config()
    assert drift() == 0
