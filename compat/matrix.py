"""The environments that CI tests. This is their only declaration."""

from typing import NamedTuple, Optional, Tuple


class Cell(NamedTuple):
    name: str
    python: str
    ray: str  # A requirement.
    date: Optional[str]  # Ray and `packages` get the dependencies of this day; `None` means today.
    packages: Tuple[str, ...]
    torch: str  # Installed whatever the date: these releases have small wheels that need no CUDA.
    runs: Tuple[str, ...]  # Arguments for pytest. Each run is a process of its own.


def _torch(selection: str) -> str:
    """Every cell runs the two example scripts, and checks the table of renames."""
    return f"--framework=torch -k '({selection}) or example_runs or agree_with or agrees_with'"


UPGRADES = "adapters or env_api or config_names or api_stack or old_scripts or inference"
STATE = "exact_restore or saves or corrections"
TF_MODELS = "tests/test_keras_predict.py tests/test_tf_models.py"
FEW_TF_MODELS = "(test_learner or bit_for_bit or not (keras_predict or tf_models))"  # Ray 2.7 runs them all.

# The longest come first, so that two at a time end together.
CELLS = (
    Cell(
        name="2.10",
        python="3.11",
        ray="ray[rllib]==2.10.0",
        date="2024-04-01",
        packages=("tensorflow-cpu==2.15.0", "tensorflow-probability==0.23.0"),
        torch="torch==2.13.0",
        runs=(
            _torch(f"(not slow and (new or {UPGRADES} or {STATE} or stats_merge)) or (reach and new)"),
            "--framework=tf2 -k '(PPO and traced) or test_learner or whole_state or test_tensorflow'",
        ),
    ),
    Cell(
        name="2.7",
        python="3.7",
        ray="ray[rllib]==2.7.1",
        date="2023-11-15",
        packages=("setuptools", "tensorflow-cpu==2.11.0", "tensorflow-probability==0.19.0"),
        torch="torch==1.12.1",
        runs=(
            _torch("not slow and (adapters or api_stack or saves or install or bit_identical)"),
            f"--framework=tf2 {TF_MODELS}",
            "--framework=tf tests/test_keras_predict.py",
        ),
    ),
    Cell(
        name="2.0",
        python="3.8",
        ray="ray[rllib]==2.0.1",
        date="2022-11-01",
        packages=("tensorflow-cpu==2.10.0", "tensorflow-probability==0.18.0", "pygame"),
        torch="torch==1.12.1",
        runs=(
            _torch("not (slow or torch_models or persistent_fault or doctor)"),
            f"--framework=tf -k 'not (slow or APPO or IMPALA) and {FEW_TF_MODELS}'",
        ),
    ),
    Cell(
        name="2.40",
        python="3.11",
        ray="ray[rllib]==2.40.0",
        date="2024-12-20",
        packages=(),
        torch="torch==2.13.0",
        runs=(_torch(f"(not slow and (env_api or api_stack or inference or {STATE})) or killed_in_a_save"),),
    ),
    Cell(
        name="newest",
        python="3.11",
        ray="ray[rllib]",
        date=None,
        packages=(
            "tensorflow",
            "tf-keras",
            "pettingzoo",
            "pygame",
            "gym-anytrading==1.3.2",
            "gym-minigrid==1.0.3",
        ),
        torch="torch==2.13.0",
        runs=(  # CI's run of the README's command has the other torch tests.
            "--framework=torch -k 'test_install or pettingzoo or published'",
            "--framework=tf2 tests/test_keras_3.py",
        ),
    ),
    Cell(
        name="2.4",
        python="3.10",
        ray="ray[rllib]==2.4.0",
        date="2023-06-04",
        packages=("pyarrow", "setuptools"),
        torch="torch==1.12.1",
        runs=(_torch("env_values or killed_mid_run or long_episodes or whole_state"),),
    ),
)
