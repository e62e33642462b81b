"""Usage: python benchmarks/checkpoints.py {old,new} WIDTH ROUNDS

Times saving over a checkpoint and restoring it, guarded against stock, for PPO with two hidden layers of that
width. A width of 3,550 makes a model of 100 MB.
"""

import gc
import itertools
import sys
import tempfile

import harness
import ray
from checks import seconds

if __name__ == "__main__":
    stack, width, rounds = sys.argv[1], *map(int, sys.argv[2:])
    ray.init(address="local", include_dashboard=False)
    settings = {
        "workers": 0,
        "train_batch_size": 32,
        "rollout_fragment_length": 32,
        "minibatch": 32,
        "epochs": 1,
    }
    harness.switch("guarded")
    algorithm = harness.build("PPO", stack, "torch", settings, {"fcnet_hiddens": [width] * 2})
    algorithm.train()
    times = {(action, run): [] for action in ("save", "restore") for run in harness.RUNS}
    gc.freeze()
    with tempfile.TemporaryDirectory() as folder:
        for order in itertools.islice(harness.rounds(), rounds + 1):
            for run, action in itertools.product(order, ("save", "restore")):
                harness.switch(run)
                times[action, run].append(seconds(lambda: getattr(algorithm, action)(f"{folder}/{run}"), 1))  # noqa: B023
    for action in ("save", "restore"):
        stock, control, guarded = (times[action, run][1:] for run in harness.RUNS)
        print(
            f"{action}, {stack} stack, width {width}: {1000 * min(stock):.0f} ms, "
            f"guarded {harness.describe(guarded, stock)}, control {harness.describe(control, stock)}"
        )
