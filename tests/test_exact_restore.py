"""A restored algorithm is the one that was saved."""

import copy
import time
import tracemalloc

import numpy as np
import pytest
import ray

from safe_rllib import safe_config, uninstall
from safe_rllib.core import releases
from safe_rllib.core.patcher import intercept

import lab
import walk
from lab import each_sampler, since

STACKS = lab.SAMPLERS if lab.TORCH else ["old"]
SCHEDULE = [[0, 0.01], [1000, 0.001]]


def config(name, stack, **more):
    """With schedules, a filter and a stored buffer, so that there is something to lose."""
    settings = {"store_buffer_in_checkpoints": True} if name in ("DQN", "SAC") else {}
    if stack == "new":
        from ray.rllib.connectors.env_to_module import MeanStdFilter

        settings["_env_to_module_connector"] = lambda *_, **__: MeanStdFilter()
        settings.update({} if name == "SAC" else {"lr": SCHEDULE})
    else:
        settings["observation_filter"] = "MeanStdFilter"
        settings.update({} if name == "SAC" else {"lr_schedule": SCHEDULE})
    if name == "PPO":
        settings["entropy_coeff" if stack == "new" else "entropy_coeff_schedule"] = SCHEDULE
    if name == "DQN":
        settings["target_network_update_freq"] = 70
    result = lab.config(name, stack, **{**settings, **more})
    vars(result).get("replay_buffer_config", {})["capacity"] = 500
    return result


def settle(algorithm):
    """Wait until a learner thread has used up its batches."""
    while releases.is_asynchronous(algorithm):
        before = lab.weights(algorithm)
        time.sleep(0.4)
        if np.array_equal(before, lab.weights(algorithm)):
            break


def trained(algorithm):
    """Train, and return a function that makes one fixed update of any such algorithm."""
    if not releases.local_learners(algorithm):
        batch = lab.sample(algorithm)
        lab.train(algorithm, 2)
        return lambda own: own.get_policy().learn_on_batch(batch.copy())
    batches = []

    def record(update, _, args, kwargs):
        batches[:] = [copy.deepcopy(args[0])]
        return update(*args, **kwargs)

    with intercept(lab.trainer(algorithm), "_update", record):
        lab.train(algorithm, 2)
        settle(algorithm)
    return lambda own: lab.trainer(own)._update(copy.deepcopy(batches[0]))


def after(update, algorithm):
    if lab.TORCH:
        pytest.importorskip("torch").manual_seed(0)
    update(algorithm)
    return lab.snapshot(algorithm)


@lab.proves("exact_restore")
@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize(
    "name",
    ["PPO", "DQN", "SAC", *["APPO", "IMPALA"] * lab.TORCH],
)
def test_whole_state_and_next_update_equal_the_saved_ones(build, tmp_path, name, stack):
    safe_config()
    original, fresh = build(config(name, stack)), build(config(name, stack, seed=1))
    update = trained(original)
    settle(original)
    checkpoint = lab.save(original, tmp_path)
    if releases.local_learners(original):
        releases.sync_weights(original)  # Asynchronous samplers lag, and restored ones do not.
    saved = walk.state_of(original)
    fresh.restore(checkpoint)
    walk.assert_same(saved, walk.state_of(fresh))
    if lab.TORCH or name != "SAC":  # TensorFlow's random numbers in its loss cannot be seeded again.
        assert np.array_equal(after(update, original), after(update, fresh))


@pytest.mark.torch_only
@pytest.mark.parametrize("name", ["PPO", "SAC"])
@pytest.mark.parametrize("way", ["restore", "set_state"])
@each_sampler
def test_going_back_in_a_trained_algorithm(build, tmp_path, stack, name, way):
    safe_config()
    algorithm = build(config(name, stack))
    algorithm.train()
    get, put = ("get_state", "set_state") if stack == "new" else ("__getstate__", "__setstate__")
    kept = lab.save(algorithm, tmp_path) if way == "restore" else getattr(algorithm, get)()
    saved = walk.state_of(algorithm)
    for _ in range(2):
        algorithm.train()
        getattr(algorithm, way if way == "restore" else put)(kept)
        walk.assert_same(saved, walk.state_of(algorithm))


@pytest.mark.torch_only
def test_target_network_in_use_on_a_gpu_is_the_one_saved(build, tmp_path):
    safe_config()
    original, fresh = build(lab.config("SAC")), build(lab.config("SAC", seed=1))
    saved, restored = lab.target_as_on_a_gpu(original), lab.target_as_on_a_gpu(fresh)
    original.train()
    fresh.restore(lab.save(original, tmp_path))
    assert np.array_equal(lab.flat(saved.state_dict()), lab.flat(restored.state_dict()))


@pytest.mark.torch_only
@each_sampler
@lab.proves("exact_restore")
def test_stock_loses_state_and_we_say_so_once(build, tmp_path, stack, warnings):
    original, fresh = build(config("PPO", stack)), build(config("PPO", stack, seed=1))
    lab.train(original, 2)
    checkpoint = lab.save(original, tmp_path)
    fresh.restore(checkpoint)
    assert walk.differences(walk.state_of(original), walk.state_of(fresh))
    safe_config()
    for _ in range(2):
        fresh.restore(checkpoint)
    assert sum("written without safe_rllib" in message for message in warnings()) == 1
    assert "betas" not in walk.differences(walk.state_of(original), walk.state_of(fresh))


@lab.proves("optimizer_state")
@pytest.mark.torch_only
@each_sampler
def test_optimizer_goes_back_to_one_state_twice(build, stack):
    algorithm = build(lab.config(stack=stack))
    algorithm.train()
    owner, state = lab.trainer(algorithm), copy.deepcopy(lab.trainer(algorithm).get_state())

    def described():
        [optimizer] = lab.optimizers(algorithm)
        [group] = optimizer.param_groups
        moments = lab.flat([optimizer.state[parameter].get("exp_avg", []) for parameter in group["params"]])
        return repr(sorted({**group, "params": None}.items())), moments.tolist()

    def after_going_back():
        given = copy.deepcopy(state)
        owner.set_state(given)
        lab.optimizers(algorithm)[0].step()
        owner.set_state(given)
        return described()

    saved = described()
    if lab.RAY >= (2, 5):
        pytest.importorskip("torch", minversion="2.1", reason="an earlier torch copies the moments itself")
    assert after_going_back() != saved
    safe_config()
    assert after_going_back() == saved


@since(2, 7)
@pytest.mark.torch_only
@each_sampler
def test_stored_replay_buffer_is_not_copied_in_memory(build, tmp_path, stack):
    class Wide(lab.DiscreteChase):
        def __init__(self, env_config=None):
            super().__init__(env_config)
            self.observation_space = lab.gym.spaces.Box(-1, 1, (10_000,), np.float32)

        def _jump(self):
            return np.resize(super()._jump(), 10_000)

    def spare(action):
        """The most memory that it needs beyond what it keeps."""
        tracemalloc.start()
        try:
            action(str(tmp_path))
            kept, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        return peak - kept

    settings = {"env": Wide, "store_buffer_in_checkpoints": True, "min_sample_timesteps_per_iteration": 1000}
    chosen = lab.config("DQN", stack, model={"fcnet_hiddens": [1]}, **settings)
    chosen.num_steps_sampled_before_learning_starts = 10**6
    algorithm = build(safe_config(chosen))
    algorithm.train()
    saving = spare(algorithm.save)
    size = sum(path.stat().st_size for path in tmp_path.rglob("*.pkl"))
    assert size > 40e6
    assert saving < 0.2 * size
    assert spare(algorithm.restore) < 0.2 * size


@pytest.mark.torch_only
@each_sampler
def test_setting_that_a_resumed_run_changes_is_not_undone(build, tmp_path, stack):
    safe_config()
    original, changed = (build(lab.config(stack=stack, entropy_coeff=value)) for value in (0.01, 0.5))
    original.train()
    changed.restore(lab.save(original, tmp_path))
    owner = lab.trainer(changed)
    scheduler = vars(owner).get("entropy_coeff_schedulers_per_module")
    assert (owner.entropy_coeff if stack == "old" else scheduler["default_policy"].get_current_value()) == 0.5


@since(2, 7)
@pytest.mark.torch_only
@each_sampler
def test_side_file_is_not_used_after_stock_has_saved_over_it(build, tmp_path, stack, warnings):
    algorithm = build(safe_config(config("PPO", stack)))
    algorithm.train()
    lab.save(algorithm, tmp_path)
    uninstall()
    algorithm.train()
    checkpoint = lab.save(algorithm, tmp_path)
    safe_config()
    algorithm.restore(checkpoint)
    assert algorithm.iteration == 2
    assert any("written without safe_rllib" in message for message in warnings())


@pytest.mark.slow
@pytest.mark.torch_only
@each_sampler
def test_remote_workers_and_learners_go_back_too(build, tmp_path, stack):
    def remote_state(algorithm):
        def of_worker(worker):
            found = {}
            weights = worker.get_weights() if stack == "old" else worker.module.get_state()
            walk.walk(
                [weights, vars(worker).get("filters"), vars(worker).get("_env_to_module")],
                "",
                found,
                {},
                None,
            )
            return {path: value for path, value in found.items() if "buffer" not in path}

        def of_learner(learner):
            return {"kl": ("", float(learner.curr_kl_coeffs_per_module["default_policy"]))}

        visits = [(releases.remote_workers, of_worker), (releases.remote_learners, of_learner)]
        states = ray.get(
            [actor.apply.remote(visit) for actors, visit in visits for actor in actors(algorithm)]
        )
        return {path: value for state in states for path, value in state.items()}

    safe_config()
    algorithm = build(config("PPO", stack, workers=1, **({"learners": 1} if stack == "new" else {})))
    algorithm.train()
    checkpoint, saved = lab.save(algorithm, tmp_path), remote_state(algorithm)
    lab.train(algorithm, 2)
    assert walk.differences(saved, remote_state(algorithm))
    algorithm.restore(checkpoint)
    walk.assert_same(saved, remote_state(algorithm))
    assert algorithm.train()["timesteps_total"] == 200
