"""Usage: python benchmarks/models.py {torch,tf,tf2,tf2-traced} WORKERS ROUNDS

Times the build of an algorithm with a custom model, guarded against stock. With tf2, it also times a
redirected `predict` against a direct call of the model, and against Keras's own `predict`.
"""

import gc
import itertools
import logging
import sys
import time

import harness
import numpy as np
import ray
from checks import seconds
from ray.rllib.models.tf.fcnet import FullyConnectedNetwork as KerasNetwork
from ray.rllib.models.torch.fcnet import FullyConnectedNetwork as TorchNetwork
from ray.rllib.utils.framework import try_import_tf

import safe_rllib


class Timed(KerasNetwork):
    """Times each of `calls` inside its forward pass."""

    calls, times = (), None

    def forward(self, input_dict, state, seq_lens):
        inputs = input_dict["obs"]
        for name, call in self.calls:
            start = time.perf_counter()
            call(inputs)
            self.times[name].append(time.perf_counter() - start)
        return super().forward(input_dict, state, seq_lens)


class Custom(TorchNetwork):
    pass


def build(framework: str, workers: int = 0):
    model = {**ray.rllib.models.MODEL_DEFAULTS, "custom_model": Custom if framework == "torch" else Timed}
    return harness.build("PPO", "old", framework, {"workers": workers, "model": model})


def builds(framework: str, workers: int, rounds: int) -> None:
    times, built = {run: [] for run in harness.RUNS}, [build(framework)]
    for order in itertools.islice(harness.rounds(), rounds):
        for run in order:
            built.pop().stop()
            harness.switch(run)
            gc.collect()
            times[run].append(seconds(lambda: built.append(build(framework, workers)), 1))
    guarded, control = (harness.describe(times[run], times["stock"]) for run in ("guarded", "control"))
    print(f"Build, {framework}, {workers} workers: guarded {guarded}, control {control}")


def calls(rows: int, is_frozen: bool) -> None:
    safe_rllib.safe_config()
    model = build("tf2").get_policy().model
    network, batch = model.base_model, try_import_tf()[1].ones((rows, 4))
    network.trainable = not is_frozen
    ways = {"direct": network, "control": network, "redirected": network.predict}
    model.times = times = {name: [] for name in ways}
    model.calls = [way for order in itertools.permutations(ways.items()) for way in order] * 100
    model({"obs": batch})
    stock = np.median([seconds(lambda: network.predict(batch, verbose=0), 1) for _ in range(20)])
    redirected, control = (
        harness.describe(times[name], times["direct"]) for name in ("redirected", "control")
    )
    print(
        f"predict, {rows} rows{', frozen' * is_frozen}: {redirected} of a direct call, control {control}; "
        f"{np.median(times['redirected']) / stock:.3f} of Keras's own"
    )


if __name__ == "__main__":
    framework = sys.argv[1]
    if framework.startswith("tf2"):
        try_import_tf()[0].enable_eager_execution()
    ray.init(address="local", include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
    if framework == "tf2":
        for rows, is_frozen in ((1, False), (1024, False), (1, True)):
            calls(rows, is_frozen)
    builds(framework, workers=int(sys.argv[2]), rounds=int(sys.argv[3]))
