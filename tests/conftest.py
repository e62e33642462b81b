import logging
import os
import shutil
import tempfile
import threading
from pathlib import Path

import pytest
from hypothesis import settings

import evidence

settings.register_profile("quick", max_examples=150, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption(
        "--framework",
        default="torch",
        choices=["torch", "tf", "tf2"],
        help="TensorFlow's graph and eager modes cannot share a process, so each needs a run of its own.",
    )
    parser.addoption("--gpu", action="store_true", help="Train on a CUDA device, wherever one is enough.")
    parser.addoption("--proofs", metavar="SHIMS", help="Run only the proofs of these shims, or of 'all'.")
    parser.addoption("--evidence", metavar="FILE", help="Write what the proofs have shown, as JSON.")


def pytest_configure(config):
    """Set what `lab` and every Ray process must find in the environment."""
    framework = config.getoption("--framework")
    search_path = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ.update(
        LAB_FRAMEWORK=framework,
        LAB_GPU="1" if config.getoption("--gpu") else "",
        PYTHONPATH=os.pathsep.join(search_path),
        OMP_NUM_THREADS="1",
        TF_CPP_MIN_LOG_LEVEL="3",
        RAY_worker_niceness="0",  # Or they starve when two test runs share the machine.
        RAY_enable_worker_prestart="0",  # Most tests need no worker.
        RAY_prestart_worker_first_driver="0",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_agent_register_timeout_ms="180000",
    )
    if framework == "torch":
        os.environ["RLLIB_TEST_NO_TF_IMPORT"] = "1"
    # For RLlib's results, and for the address that `ray start` leaves for every later `ray.init()`.
    # Directly under /tmp, since the paths of Ray's sockets must be short.
    scratch = tempfile.mkdtemp(dir="/tmp")
    config.add_cleanup(lambda: shutil.rmtree(scratch, ignore_errors=True))
    os.environ.update(HOME=scratch, RAY_TMPDIR=scratch)
    if config.getoption("--proofs"):
        config.pluginmanager.register(evidence.Proofs(config))


def pytest_collection_modifyitems(config, items):
    """A TensorFlow run leaves out what does not depend on the framework."""
    if config.getoption("--framework") != "torch":
        items[:] = [item for item in items if not item.get_closest_marker("torch_only")]


@pytest.fixture(scope="session")
def local_ray():
    import ray

    ray.init(
        address="local", num_cpus=8, include_dashboard=False, log_to_driver=False, object_store_memory=2**28
    )
    yield
    ray.shutdown()


@pytest.fixture(autouse=True)
def stock_rllib():
    """Every test starts on stock RLlib."""
    import safe_rllib

    yield
    safe_rllib.uninstall()


@pytest.fixture
def build(local_ray):
    """Builds algorithms, and stops them after the test."""
    built = []

    def build(config, algorithm_class=None):
        algorithm_class = algorithm_class or config.algo_class
        takes_objects = isinstance(config, dict) or hasattr(config, "items")  # From Ray 2.2, reliably.
        built.append(algorithm_class(config if takes_objects else config.to_dict()))
        return built[-1]

    yield build
    for algorithm in built:
        algorithm.stop()
    # Many releases leave learner threads polling, which slows the tests that follow.
    for thread in threading.enumerate():
        if hasattr(thread, "request_stop"):
            thread.request_stop()
        elif "Learner" in type(thread).__name__:
            thread.stopped = True
            getattr(vars(thread).get("_in_queue"), "_buffer", []).clear()  # Or it may spin on spent batches.


@pytest.fixture
def warnings(caplog):
    """A function that returns what the library has logged, but for what it says in every run on a release."""
    caplog.set_level(logging.WARNING, logger="safe_rllib")
    return lambda: [
        message
        for name, _, message in caplog.record_tuples
        if name == "safe_rllib" and "wrong value targets" not in message
    ]
