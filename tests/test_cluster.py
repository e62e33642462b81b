"""A head and two more nodes, each started with `ray start`, and a driver that connects afterwards."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

import lab

pytestmark = [pytest.mark.slow, pytest.mark.torch_only]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The head's address. The node with the resource "bare" cannot import the library."""
    logs, port, nodes = tmp_path_factory.mktemp("logs"), free_port(), []

    def start(number, *arguments, **variables):
        ports = [f"--min-worker-port={21000 + 100 * number}", f"--max-worker-port={21099 + 100 * number}"]
        command = [
            str(Path(sys.executable).with_name("ray")),
            "start",
            "--block",
            "--node-ip-address=127.0.0.1",
        ]
        command += [f"--object-store-memory={10**8}", f"--dashboard-agent-listen-port={free_port()}", *ports]
        environment = {
            **os.environ,
            "PYTHONUNBUFFERED": "1",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
            **variables,
        }
        log = logs / f"{number}.log"
        with log.open("w") as output:
            nodes.append(
                subprocess.Popen([*command, *arguments], env=environment, stdout=output, stderr=output)
            )
        deadline = time.monotonic() + 120
        while "Ray runtime started" not in log.read_text():
            assert nodes[-1].poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)

    try:
        start(0, "--head", f"--port={port}", "--num-cpus=0", "--include-dashboard=false")
        join = [f"--address=127.0.0.1:{port}", "--num-cpus=4"]
        start(1, *join, '--resources={"equipped": 4}')
        start(2, *join, '--resources={"bare": 4}', PYTHONPATH=str(lab.WITHOUT_LIBRARY))
        yield f"127.0.0.1:{port}"
    finally:
        for node in reversed(nodes):
            node.terminate()  # `ray start --block` ends the node's processes as it exits.
            node.wait(timeout=60)
        for address_file in Path(os.environ["RAY_TMPDIR"]).glob("ray/ray_current_cluster"):
            address_file.unlink()


@pytest.fixture(scope="module")
def report(cluster):
    return lab.run_job("use_cluster", address=cluster)


def test_worker_on_another_node_is_guarded(report):
    assert report["equipped"] == {"is_on_another_node": True, "stats_merge": "applied", "skipped_updates": 0}


@pytest.mark.parametrize("process", ["worker", "trial"])
def test_node_without_the_library_is_an_error_that_says_how_to_install_it(report, process):
    assert "cannot import safe_rllib" in report[process]
    assert f"{Path(sys.executable).parent}" in report[process]
    assert "-m pip install" in report[process]
