"""Saves that fail or are killed, and checkpoints that are damaged."""

import contextlib
import io
import itertools
import os
import pickle
import shutil
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import tree
from hypothesis import given
from hypothesis import strategies as st
from ray import tune

from safe_rllib import SafeRLlibError, safe_config
from safe_rllib.core.patcher import intercept
from safe_rllib.shims.state import _damage, _folder

import lab
from lab import RAY, each_sampler, since

pytestmark = pytest.mark.torch_only

FIXTURE = Path(__file__).with_name("checkpoint_format_1")
EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "shutil.rmtree"}


def twice_trained(build, stack, folder):
    """An algorithm, the checkpoint of its first iteration, and the weights in that."""
    algorithm = build(lab.config(stack=stack))
    algorithm.train()
    checkpoint, weights = lab.save(algorithm, folder), lab.snapshot(algorithm)
    algorithm.train()
    return algorithm, checkpoint, weights


def killed_save(algorithm, folder, event_number):
    """Save in a child process that gets SIGKILL just before its n-th call on the file system."""
    child = os.fork()
    if child == 0:
        events = itertools.count()

        def die(event, arguments):
            if event in EVENTS and str(folder) in str(arguments[0]) and next(events) == event_number:
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            sys.addaudithook(die)
            algorithm.save_checkpoint(str(folder))
        finally:
            os._exit(0)
    return os.WIFSIGNALED(os.waitpid(child, 0)[1])


@since(2, 7)
@pytest.mark.skipif(sys.version_info < (3, 8), reason="needs audit hooks")
@lab.cpu_only("a forked process cannot read the weights")
@each_sampler
def test_save_that_is_killed_at_any_point_leaves_a_whole_checkpoint(build, tmp_path, stack):
    safe_config()
    algorithm, first, old = twice_trained(build, stack, tmp_path / "first")
    new, reader, outcomes = lab.snapshot(algorithm), build(lab.config(stack=stack)), []
    notes = [Path("notes.txt"), Path("policies" if stack == "old" else "learner_group", "notes.txt")]
    for note in notes:
        (first / note).write_text("mine")
    for event_number in itertools.count(0, 1 if stack == "old" else 3):
        folder = shutil.copytree(first, tmp_path / str(event_number))
        was_killed = killed_save(algorithm, folder, event_number)
        reader.restore(str(folder))
        outcomes.append(reader.iteration)
        assert np.array_equal(lab.snapshot(reader), {1: old, 2: new}[reader.iteration])
        assert [(folder / note).read_text() for note in notes] == ["mine"] * 2
        if not was_killed:
            break
    assert outcomes == sorted(outcomes)
    assert min(outcomes.count(1), outcomes.count(2)) >= 2


@lab.proves("atomic_saves")
@pytest.mark.skipif(not ((2, 40) <= RAY < (2, 45) or (2, 48) <= RAY < (2, 53)), reason="has no such fault")
def test_statistic_that_a_learner_thread_adds_to_is_saved():
    from ray.rllib.utils.metrics.stats import Stats

    def saved():
        statistic = Stats(reduce="mean", window=10)
        statistic.push(1.0)

        def log_meanwhile(rebuild, _, args, kwargs):
            statistic.values.append(2.0)
            return rebuild(*args, **kwargs)

        with intercept(tree, "unflatten_as", log_meanwhile):
            return list(statistic.get_state()["values"])

    with pytest.raises(ValueError, match="Could not pack"):
        saved()
    safe_config()
    assert saved() == [1.0]


@lab.proves("atomic_saves")
@each_sampler
@pytest.mark.parametrize("is_guarded", [False, True])
def test_save_that_fails_keeps_the_previous_checkpoint(build, tmp_path, stack, is_guarded):
    if is_guarded:
        safe_config()
    algorithm = build(lab.config(stack=stack))
    checkpoint, weights = lab.save(algorithm, tmp_path), lab.weights(algorithm)
    algorithm.config["env_config"]["handle"] = threading.Lock()
    if RAY < (2, 1):  # Its checkpoints hold no config.
        algorithm.__getstate__ = lambda: algorithm.config
    with pytest.raises(TypeError, match="pickle"):
        algorithm.save(str(tmp_path))
    with contextlib.nullcontext() if is_guarded else pytest.raises((AttributeError, EOFError, ValueError)):
        assert np.array_equal(lab.weights(lab.load(checkpoint)), weights)
    assert not list(tmp_path.rglob(_folder.STAGE))


@since(2, 7)
@each_sampler
def test_storage_that_cannot_rename(build, tmp_path, stack, monkeypatch):
    def refuse(*_):
        raise OSError(38, "Function not implemented")

    safe_config()
    algorithm, checkpoint, _ = twice_trained(build, stack, tmp_path)
    monkeypatch.setattr(os, "rename", refuse)
    assert np.array_equal(lab.snapshot(lab.load(lab.save(algorithm, checkpoint))), lab.snapshot(algorithm))


@since(2, 40)
def test_relative_path_and_another_filesystem(build, tmp_path, monkeypatch):
    from pyarrow import fs

    monkeypatch.chdir(tmp_path)
    algorithm, other = build(lab.config(stack="new")), build(lab.config(stack="new", seed=1))
    with pytest.raises(Exception, match="URI has empty scheme"):
        algorithm.save("runs/first")
    safe_config()
    algorithm.save("runs/first")
    assert np.array_equal(lab.weights(lab.load("runs/first")), lab.weights(algorithm))
    store = fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
    algorithm.save_to_path("bucket/run", filesystem=store)
    other.restore_from_path("bucket/run", filesystem=store)
    assert np.array_equal(lab.weights(other), lab.weights(algorithm))
    algorithm.config.env_config["handle"] = threading.Lock()
    with pytest.raises(TypeError):
        algorithm.save_to_path("bucket/run", filesystem=store)
    with pytest.raises(SafeRLlibError, match="a save was stopped"):
        other.restore_from_path("bucket/run", filesystem=store)


@lab.proves("damaged_checkpoints")
@each_sampler
def test_cut_file_is_named(build, tmp_path, stack):
    algorithm = build(lab.config(stack=stack))
    checkpoint = lab.save(algorithm, tmp_path)
    names = ("checkpoint-0", "policy_state.pkl", "module_state.p*")
    path = min(path for name in names for path in tmp_path.rglob(name) if "env_runner" not in path.parts)
    os.truncate(path, path.stat().st_size // 2)
    unpickler = sys.modules.get("pickle5", pickle)  # Ray brings its own on Python 3.7.
    with pytest.raises((EOFError, OSError, unpickler.UnpicklingError, RuntimeError)) as caught:
        algorithm.restore(checkpoint)
    assert path.name not in str(caught.value)
    safe_config()
    with pytest.raises(SafeRLlibError, match=f"{path.name} is cut short"):
        algorithm.restore(checkpoint)


@each_sampler
@pytest.mark.parametrize("is_stock", [False, True])
def test_damage_to_any_state_file_is_named_and_changes_nothing(build, tmp_path, stack, is_stock):
    if not is_stock:
        safe_config()
    algorithm, checkpoint, _ = twice_trained(build, stack, tmp_path)
    safe_config()
    before = lab.snapshot(algorithm)
    names = (
        "checkpoint-1",
        "*algorithm_state.pkl",
        "policy_state.pkl",
        "module_state.p*",
        "learner/state.pkl",
    )
    paths = [path for name in (*names, "safe_rllib_state.pkl") for path in Path(checkpoint).rglob(name)]
    assert paths
    for path, is_missing in itertools.product(paths, [False, True]):
        if is_missing and (RAY < (2, 1) or (is_stock and RAY < (2, 4))):
            continue  # Nothing there says which files it should have.
        whole = path.read_bytes()
        path.unlink() if is_missing else path.write_bytes(
            whole[: whole.index(b".", len(whole) // 2) + 1][:-1]
        )
        with pytest.raises(
            SafeRLlibError, match=f"{path.stem}.* is {'missing' if is_missing else 'cut short'}"
        ):
            algorithm.restore(checkpoint)
        path.write_bytes(whole)
    assert (algorithm.iteration, np.array_equal(lab.snapshot(algorithm), before)) == (2, True)


@since(2, 40)
def test_missing_folder_is_refused_and_one_component_loads_on_purpose(build, tmp_path):
    algorithm, checkpoint, _ = twice_trained(build, "new", tmp_path / "run")
    shutil.move(Path(checkpoint, "learner_group"), tmp_path)
    assert not np.array_equal(lab.weights(lab.load(checkpoint)), lab.weights(algorithm))  # Random weights.
    safe_config()
    with pytest.raises(SafeRLlibError, match="learner_group/ is missing"):
        lab.load(checkpoint)
    before, part = lab.weights(algorithm), "learner_group/learner/rl_module"
    algorithm.restore_from_path(tmp_path / part, component=part)
    assert not np.array_equal(lab.weights(algorithm), before)


@pytest.mark.skipif(RAY != (2, 10), reason="RLlib's own files load only on the release that wrote them")
def test_checkpoint_of_format_1_loads(build):
    safe_config()
    algorithm = build(
        lab.config(
            env="CartPole-v1",
            model={"fcnet_hiddens": [2]},
            lr_schedule=[[0, 0.01], [1000, 0]],
            enable_connectors=False,
        )
    )
    algorithm.restore(str(FIXTURE))
    assert (algorithm.iteration, algorithm.get_policy().num_grad_updates) == (2, 8)
    assert algorithm.get_policy().cur_lr == pytest.approx(0.008)


@given(st.lists(st.sampled_from([0, 1, 3, 300, 70_000]), max_size=4), st.integers(2, 4), st.floats(0, 1))
def test_any_cut_of_a_pickle_is_found(sizes, protocol, share):
    whole = pickle.dumps([b"." * size for size in sizes], protocol)
    cut = whole[: int(share * (len(whole) - 1))]
    assert _damage._pickle_ends(io.BytesIO(whole), len(whole))
    with contextlib.suppress(ValueError):  # An argument that is cut short.
        assert not _damage._pickle_ends(io.BytesIO(cut), len(cut))


def test_later_format_is_refused(build, tmp_path):
    safe_config()
    algorithm, checkpoint, _ = twice_trained(build, "old", tmp_path)
    Path(checkpoint, _folder.MANIFEST).write_text('{"format": 99}')
    with pytest.raises(SafeRLlibError, match="Upgrade safe_rllib"):
        algorithm.restore(checkpoint)


@pytest.mark.slow
def test_tune_run_that_is_killed_in_a_save_resumes_and_finishes(local_ray, tmp_path):
    class Doomed(lab.algorithm_class("PPO")):
        def save_checkpoint(self, checkpoint_dir):
            if self.iteration == 3 and not (tmp_path / "killed").exists():
                (tmp_path / "killed").touch()
                _folder.Folder.write_manifest = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
            return super().save_checkpoint(checkpoint_dir)

    safe_config()
    config = lab.config(stack=lab.SAMPLERS[-1]).to_dict()
    analysis = tune.run(
        Doomed, config=config, stop={"training_iteration": 4}, checkpoint_freq=1, max_failures=1, verbose=0
    )
    result = analysis.trials[0].last_result
    assert (tmp_path / "killed").exists()
    assert (result["training_iteration"], result["timesteps_total"]) == (4, 400)
    assert result["iterations_since_restore"] == 2
