"""Checkpoints pass both ways between stock RLlib and the library."""

import contextlib
import pickle

import numpy as np
import pytest

from safe_rllib import safe_config, uninstall

import lab

STACKS = [
    stack for stack in lab.STACKS if "old" in stack or lab.RAY >= (2, 6)
]  # Learners were not saved before.
each_stack = pytest.mark.parametrize("stack", STACKS)
untraced_stacks = pytest.mark.parametrize("stack", [stack for stack in STACKS if "traced" not in stack])


@untraced_stacks
def test_stock_checkpoint_loads_with_the_library(build, tmp_path, stack):
    stock = build(lab.config(stack=stack))
    stock.train()
    checkpoint = lab.save(stock, tmp_path)
    safe_config()
    guarded = build(lab.config(stack=stack, seed=1))
    guarded.restore(checkpoint)
    assert np.array_equal(lab.weights(guarded), lab.weights(stock))
    assert lab.skipped(guarded.train()) == 0


@lab.proves("module_weights")
@lab.since(2, 8)
@pytest.mark.torch_only
def test_learners_weights_load_with_a_torch_that_is_newer_than_ray(build, tmp_path):
    pytest.importorskip("torch", minversion="2.6")
    original, fresh = (build(lab.config(stack="new", seed=seed)) for seed in (0, 1))
    checkpoint = lab.save(original, tmp_path)
    fault = pytest.raises(pickle.UnpicklingError, match="Weights only load failed")
    with fault if lab.has_fault("module_weights") else contextlib.nullcontext():
        fresh.restore(checkpoint)
    fresh = build(safe_config(lab.config(stack="new", seed=1)))
    fresh.restore(checkpoint)
    assert np.array_equal(lab.weights(fresh), lab.weights(original))


@lab.proves("supervision")
@each_stack
def test_counters_survive_a_checkpoint(build, tmp_path, stack):
    safe_config()
    first = build(lab.config(stack=stack, fault=lab.BadRewards(on=True, every=1000)))
    skipped = lab.skipped(lab.train(first, 2))
    checkpoint = lab.save(first, tmp_path)
    uninstall()
    second = build(safe_config(lab.config(stack=stack, seed=1)))
    second.restore(checkpoint)
    assert lab.skipped(second.train()) == skipped > 0


@pytest.mark.slow
@untraced_stacks
def test_checkpoint_loads_without_the_library(build, tmp_path, monkeypatch, stack):
    env = "FrozenLake-v1" if stack in lab.SAMPLERS[1:] else "CartPole-v1"  # The first must be flattened.
    algorithm = build(safe_config(lab.config(stack=stack, env=env), patience=3))
    algorithm.train()
    monkeypatch.setenv("PYTHONPATH", str(lab.WITHOUT_LIBRARY))
    script = lab.WITHOUT_LIBRARY / "resume.py"
    assert lab.run_python(script, lab.save(algorithm, tmp_path), lab.FRAMEWORK) == "trained iteration 2"


@pytest.mark.slow
@pytest.mark.torch_only
@each_stack
def test_checkpoint_brings_the_guards_to_a_fresh_process(build, tmp_path, stack):
    safe_config()
    algorithm = build(lab.config(stack=stack))
    spoiling = lab.spoil_gradient(algorithm)
    skipped = lab.skipped(algorithm.train())
    spoiling.stop()
    report = lab.run_job("resume", lab.save(algorithm, tmp_path), stack)
    assert report["skipped_updates"] == 2 * skipped > 0
    assert report["unchanged"]
