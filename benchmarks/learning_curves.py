"""Usage: python benchmarks/learning_curves.py

Trains the demo's job over several seeds with no faults, and with the same faults on stock RLlib and guarded.
Prints the final returns and draws docs/learning_curves.png. Needs matplotlib.
"""

import contextlib
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import safe_rllib
from safe_rllib.demo import faults, job

SEEDS, ITERATIONS = range(5), 24


def bad_values(env, observation, reward):
    return faults.nan_observation(env, *faults.nan_reward(env, observation, reward))


def curve(seed: int, guarded: bool, faulty: bool) -> np.ndarray:
    """The mean return in each iteration, and NaN after a crash."""
    safe_rllib.uninstall()
    settings = {"seed": seed, "env_config": {"seed": seed, **({"fault": bad_values} if faulty else {})}}
    returns = np.full(ITERATIONS, np.nan)
    with contextlib.suppress(*([ValueError] if faulty and not guarded else [])):
        for index, progress in enumerate(
            job.train(guarded, ITERATIONS, settings, faults.nan_gradient if faulty else None)
        ):
            returns[index] = progress.mean_return
    return returns


def main() -> None:
    figure, axes = plt.subplots(figsize=(7, 3.2), layout="constrained")
    for name, colour, guarded, faulty in (
        ("No faults", "grey", False, False),
        ("Faults, safe_config()", "tab:blue", True, True),
        ("Faults, stock RLlib (crashes at x)", "tab:red", False, True),
    ):
        curves = np.array([curve(seed, guarded, faulty) for seed in SEEDS])
        lasted, iterations = np.isfinite(curves).all(axis=0).sum(), np.arange(1, ITERATIONS + 1)
        mean = curves.mean(axis=0)
        axes.plot(iterations, mean, color=colour, label=name)
        axes.fill_between(
            iterations, curves.min(axis=0), curves.max(axis=0), color=colour, alpha=0.2, linewidth=0
        )
        if lasted < ITERATIONS:
            axes.plot(lasted, mean[lasted - 1], "x", color=colour, markersize=10, markeredgewidth=2)
        final = curves[:, -1]
        print(f"{name}: {lasted} lasted, final {final.mean():.2f} ({min(final):.2f} to {max(final):.2f})")
    axes.set(xlabel="Iteration", ylabel=f"Return (mean and range of {len(SEEDS)} seeds)")
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(Path(__file__).parent.parent / "docs" / "learning_curves.png", dpi=110)


if __name__ == "__main__":
    main()
