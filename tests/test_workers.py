"""Dead and slow workers, dead learner threads, and batches with no rows."""

import os
import signal
import time

import numpy as np
import pytest
from ray.rllib.execution.train_ops import multi_gpu_train_one_step, train_one_step
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

from safe_rllib import SafeRLlibError, safe_config
from safe_rllib.demo.toy import Chase, gym

import lab
from lab import each_sampler, since

pytestmark = pytest.mark.torch_only
slow = pytest.mark.slow


def remote(name="PPO", stack="old", **settings):
    restarts = {"restart_workers": True, "workers": 1, **({"restart_delay": 0} if lab.RAY >= (2, 4) else {})}
    return lab.config(name, stack, **{**restarts, **settings})


def empty_batches(result):
    return result["safe_rllib"]["empty_batches"]


class Camera(Chase):
    """As first reported: observations of 500x500x2 floats."""

    def __init__(self, env_config):
        super().__init__(env_config)
        self.observation_space = gym.spaces.Box(0, 1, (500, 500, 2), np.float32)

    def _jump(self):
        super()._jump()
        return np.zeros((500, 500, 2), np.float32)


def killed_at(step, marker=None):
    """The worker is killed at this step of its life: always, or only if `marker` does not exist yet."""

    def fault(env, observation, reward):
        if env.env_config.worker_index and env.total_steps == step and not (marker and marker.exists()):
            if marker:
                marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return observation, reward

    return fault


def camera_config(fault):
    sizes = {"train_batch_size": 10, "rollout_fragment_length": 10, "minibatch": 10, "epochs": 1}
    model = {"conv_filters": [[1, [10, 10], 100], [2, [5, 5], 1]]}
    return remote(env=Camera, fault=fault, model=model, min_sample_timesteps_per_iteration=0, **sizes)


@slow
@since(2, 2)
@lab.proves("worker_recovery")
def test_workers_killed_mid_run(build, warnings, tmp_path):
    stock = build(camera_config(killed_at(15, tmp_path / "stock")))
    stock.train()
    before = lab.weights(stock)
    with pytest.raises((KeyError, ValueError, AssertionError)):
        stock.train()
        assert not np.array_equal(before, lab.weights(stock))

    algorithm = build(safe_config(camera_config(killed_at(15, tmp_path / "guarded"))))
    algorithm.train()
    before = lab.weights(algorithm)
    assert empty_batches(algorithm.train()) == 1
    assert not np.array_equal(before, lab.weights(algorithm))
    assert "One observation takes 2 MB, so a batch of 10 takes 20 MB" in warnings()[0]


@slow
@since(2, 2)
@each_sampler
def test_restarted_worker_samples_with_the_trained_weights(build, tmp_path, stack):
    safe_config()
    algorithm = build(remote(stack=stack, fault=killed_at(150, tmp_path / "died")))
    algorithm.train()
    result = algorithm.train()
    assert empty_batches(result) == 1
    [actor], [local] = lab.releases.remote_workers(algorithm), lab.releases.local_workers(algorithm)

    def weights(worker):
        return lab.flat(worker.module.get_state() if stack == "new" else worker.get_weights())

    assert np.array_equal(lab.ray.get(actor.apply.remote(weights)), weights(local))


@slow
@since(2, 2)
@pytest.mark.parametrize("name", ["DQN", "IMPALA"])
def test_env_that_always_raises_is_quoted(build, name):
    def fault(env, observation, reward):
        if env.env_config.worker_index:
            raise ZeroDivisionError("no gears")
        return observation, reward

    safe_config()
    patient = {"learner_queue_timeout": 100} if name == "IMPALA" else {}
    algorithm = build(remote(name, lab.SAMPLERS[-1], fault=fault, **patient))
    with pytest.raises(
        SafeRLlibError, match=r"(?s)died 2 times in a row.*in fault.*ZeroDivisionError: no gears"
    ):
        lab.train(algorithm, 500)


@slow
@since(2, 2)
def test_workers_that_may_not_restart(build):
    safe_config()
    algorithm = build(remote(stack=lab.SAMPLERS[-1], fault=killed_at(5), most_restarts=0))
    with pytest.raises(SafeRLlibError, match=r"(?s)Ray has not restarted any.*lack of memory.*batch of 100"):
        algorithm.train()


@slow
@lab.proves("worker_startup")
def test_workers_that_cannot_start_are_quoted(build):
    class Broken(Chase):
        def __init__(self, env_config):
            raise ZeroDivisionError("no gears")

    config = lab.config(env=Broken, workers=1, restart_workers=True)
    if lab.has_fault("worker_startup"):
        with pytest.raises(IndexError):
            build(config)
    with pytest.raises(Exception, match="no gears") as caught:
        build(safe_config(config))
    assert isinstance(caught.value, SafeRLlibError) == lab.has_fault("worker_startup")


@slow
@since(2, 34)
def test_slow_workers_are_waited_for(build, warnings):
    def fault(env, observation, reward):
        time.sleep(0.005)
        return observation, reward

    config = remote(stack=lab.SAMPLERS[-1], fault=fault, sample_timeout_s=0.1)
    config.min_sample_timesteps_per_iteration = 0
    stock = build(config)
    before = lab.weights(stock)
    stock.train()
    assert np.array_equal(before, lab.weights(stock))

    algorithm = build(safe_config(config))
    for _ in range(2):
        before = lab.weights(algorithm)
        assert empty_batches(algorithm.train()) == 1
        assert not np.array_equal(before, lab.weights(algorithm))
    assert ["Raise that setting" in warning for warning in warnings()] == [True]


@each_sampler
@pytest.mark.parametrize(
    "learners", [pytest.param(0, marks=lab.proves("learner_threads")), pytest.param(1, marks=slow)]
)
def test_dead_learner_thread_is_quoted(build, stack, learners):
    if learners and stack == "old":
        pytest.skip("the old stack has no remote Learners")
    if not learners and stack == "new" and (2, 41) <= lab.RAY < (2, 43):
        pytest.skip("a local Learner has no thread")

    def break_updates(trainer):
        def fail(*_, **__):
            raise ZeroDivisionError("no loss")

        trainer.loss = trainer.compute_loss_for_module = fail

    if not learners:
        stock = build(lab.config("APPO", stack))
        break_updates(lab.trainer(stock))
        with pytest.raises((lab.Hung, RuntimeError, AssertionError)) as caught:
            lab.within(3, lambda: lab.train(stock, 200))
        assert "no loss" not in str(caught.value)

    safe_config()
    algorithm = build(lab.config("APPO", stack, **({"learners": learners} if learners else {})))
    for actor in lab.releases.remote_learners(algorithm):
        lab.ray.get(actor.apply.remote(break_updates))
    if not learners:
        break_updates(lab.trainer(algorithm))
    with pytest.raises(SafeRLlibError, match=r"(?s)learner thread has died.*no loss"):
        lab.train(algorithm, 200)


@pytest.mark.parametrize("operation", [train_one_step, multi_gpu_train_one_step])
@lab.proves("empty_batches")
def test_empty_batch_never_reaches_the_loss(build, warnings, operation):
    algorithm = build(lab.two_policies(lab.config()))
    rows = lab.releases.local_workers(algorithm)[0].sample().policy_batches["well"]
    if operation is multi_gpu_train_one_step:
        with pytest.raises((KeyError, ValueError)):
            operation(algorithm, MultiAgentBatch({"sick": SampleBatch()}, 0))

    safe_config()
    algorithm.train()
    assert list(operation(algorithm, MultiAgentBatch({"well": rows, "sick": SampleBatch()}, 100))) == ["well"]
    assert not warnings()
    assert operation(algorithm, SampleBatch()) == {}
    assert empty_batches(algorithm.train()) == 1
    with pytest.raises(SafeRLlibError, match="had no rows"):
        for _ in range(20):
            operation(algorithm, SampleBatch())


@since(2, 4)
@lab.proves("empty_batches")
def test_empty_batch_never_reaches_a_learner(build, warnings):
    def update_on_nothing(algorithm):
        method = "update_from_batch" if (2, 10) <= lab.RAY < (2, 44) else "update"
        empty = MultiAgentBatch({"default_policy": SampleBatch()}, 0)
        return getattr(algorithm.learner_group, method)(batch=empty)

    if lab.RAY < (2, 44):
        with pytest.raises(Exception, match=r"obs|backward|^$"):
            update_on_nothing(build(lab.config(stack="new")))

    algorithm = build(safe_config(lab.config(stack="new")))
    before = lab.snapshot(algorithm)
    assert not update_on_nothing(algorithm)
    assert np.array_equal(before, lab.snapshot(algorithm))
    assert (empty_batches(algorithm.train()), len(warnings())) == (1, 1)


LSTM = {"use_lstm": True, "lstm_cell_size": 4, "max_seq_len": 20}


@each_sampler
@lab.proves("batch_settings")
def test_minibatch_shorter_than_a_sequence_fails_the_build(build, stack):
    config = lab.config(stack=stack, model=LSTM, minibatch=8, env_config={"length": 50})
    with pytest.raises((KeyError, RuntimeError, ValueError, AssertionError)):
        build(config).train()
    with pytest.raises(SafeRLlibError, match=r"minibatch of 8 rows.*max_seq_len is 20.*to 20 or more"):
        build(safe_config(config))
    config = lab.config(stack=stack, model=LSTM, minibatch=20, env_config={"length": 50})
    assert lab.skipped(build(config).train()) == 0


def test_simple_optimizer_needs_a_row_to_spare(build):
    with pytest.raises(SafeRLlibError, match="to 21 or more"):
        build(safe_config(lab.config(model=LSTM, minibatch=20, simple_optimizer=True)))


@lab.proves("short_batches")
def test_recurrent_policy_with_few_rows_is_trained(build, warnings):
    def is_trained():
        config = lab.two_policies(lab.config(model=LSTM, simple_optimizer=True, minibatch=80))
        config.env_config = {"length": 3}  # Agent 1 leaves each episode early.
        algorithm = build(config)
        before = lab.weights(algorithm, "sick")
        algorithm.train()
        return not np.array_equal(before, lab.weights(algorithm, "sick"))

    assert not is_trained()
    safe_config()
    assert is_trained()
    assert "has 30 rows, fewer than a minibatch of 80" in warnings()[0]
