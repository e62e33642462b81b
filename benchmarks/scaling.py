"""Usage: python benchmarks/scaling.py

Times what the guards add to each iteration on the driver, which is to collect every worker's report, with
one remote worker and with ten.
"""

import statistics

import harness
import ray
from checks import seconds
from workloads import batch

from safe_rllib import safe_config
from safe_rllib.shims.runs import supervision


def per_worker(algorithm: object, workers: int) -> float:
    run = supervision._run_of(algorithm)
    return seconds(lambda: (run.enlist(algorithm), run.settle(algorithm)), 20) / workers


if __name__ == "__main__":
    ray.init(address="local", include_dashboard=False, log_to_driver=False)
    safe_config()
    algorithms = {
        workers: harness.build("PPO", "new", "torch", batch(20, workers, train_batch_size=200, epochs=1))
        for workers in (1, 10)
    }
    for algorithm in algorithms.values():
        algorithm.train()
    one, ten = zip(*([per_worker(own, workers) for workers, own in algorithms.items()] for _ in range(30)))
    print(f"One worker: {1000 * statistics.median(one):.2f} ms. Each of ten: {harness.describe(ten, one)}")
