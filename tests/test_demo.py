import subprocess
import sys

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.torch_only]


@pytest.mark.parametrize(
    ("fault", "counter"), [([], "skipped_updates: 1"), (["nan-reward"], "bad_env_steps: 3")]
)
def test_stock_dies_and_the_guarded_run_finishes(tmp_path, fault, counter):
    command = [sys.executable, "-m", "safe_rllib", "demo", *fault, "--iterations=6"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=280)
    assert "Stock RLlib died in iteration 4" in output
    assert "With safe_config() finished" in output
    assert counter in output
