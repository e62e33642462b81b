"""The releases, and the environments that CI and the sweep test. This is their only declaration."""

from typing import NamedTuple, Optional, Tuple

# The last patch of each minor release, and the day on which it came out.
RELEASES = {
    "2.0.1": "2022-10-22",
    "2.1.0": "2022-11-08",
    "2.2.0": "2022-12-13",
    "2.3.1": "2023-03-25",
    "2.4.0": "2023-04-25",
    "2.5.1": "2023-06-21",
    "2.6.3": "2023-08-15",
    "2.7.2": "2023-12-04",
    "2.8.1": "2023-12-01",
    "2.9.3": "2024-02-22",
    "2.10.0": "2024-03-21",
    "2.11.0": "2024-04-17",
    "2.12.0": "2024-04-25",
    "2.20.0": "2024-05-01",
    "2.21.0": "2024-05-08",
    "2.22.0": "2024-05-14",
    "2.23.0": "2024-05-22",
    "2.24.0": "2024-06-06",
    "2.30.0": "2024-06-20",
    "2.31.0": "2024-06-26",
    "2.32.0": "2024-07-10",
    "2.33.0": "2024-07-25",
    "2.34.0": "2024-07-30",
    "2.35.0": "2024-08-27",
    "2.36.1": "2024-09-23",
    "2.37.0": "2024-09-24",
    "2.38.0": "2024-10-23",
    "2.39.0": "2024-11-12",
    "2.40.0": "2024-12-03",
    "2.41.0": "2025-01-23",
    "2.42.1": "2025-02-11",
    "2.43.0": "2025-02-27",
    "2.44.1": "2025-03-27",
    "2.45.0": "2025-04-29",
    "2.46.0": "2025-05-07",
    "2.47.1": "2025-06-17",
    "2.48.0": "2025-07-18",
    "2.49.2": "2025-09-19",
    "2.50.1": "2025-10-18",
    "2.51.2": "2025-11-29",
    "2.52.1": "2025-11-28",
    "2.53.0": "2025-12-20",
    "2.54.1": "2026-03-25",
    "2.55.1": "2026-04-22",
    "2.56.1": "2026-07-17",
    "2.57.1": "2026-10-21",
    "2.58.2": "2026-11-18",
    "2.59.0": "2026-10-02",
    "2.60.1": "2026-11-23",
    "2.61.0": "2026-12-05",
}


class Cell(NamedTuple):
    name: str
    ray: Optional[str]  # One of `RELEASES`, with the dependencies of its day. `None` is today's newest.
    python: str
    torch: str  # Installed whatever the day, so that the cells share a few large downloads.
    packages: Tuple[str, ...]
    runs: Tuple[str, ...]  # Commands. TensorFlow's graph and eager modes cannot share a process.


def minor(version: str) -> Tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))


PROOFS = "pytest --proofs=all"
TF_PROOFS = (f"{PROOFS} --framework=tf", f"{PROOFS} --framework=tf2 -k 'not traced'")
KERAS_2_AND_3 = (
    *(f"TF_USE_LEGACY_KERAS=1 {run}" for run in TF_PROOFS),
    f"{PROOFS} --framework=tf2 tests/test_keras_3.py",
)

# Python, torch and TensorFlow, by the first release that is tested with them.
_TOOLS = {
    (2, 0): (
        "3.8",
        "1.12.1",
        ("tensorflow-cpu==2.10.0", "tensorflow-probability==0.18.0", "numpy<1.24", "pygame"),
    ),
    (2, 3): ("3.10", "1.12.1", ("tensorflow-cpu==2.11.0", "tensorflow-probability==0.19.0")),
    (2, 8): ("3.11", "2.13.0", ("tensorflow-cpu==2.15.0", "tensorflow-probability==0.23.0")),
    (2, 47): ("3.11", "2.13.0", ("tensorflow==2.19.0", "tf-keras==2.19.0", "pydantic")),
}


def whole(ray: str) -> Cell:
    """The sweep's cell: the proofs of all shims, in every framework."""
    python, torch, packages = _TOOLS[max(first for first in _TOOLS if first <= minor(ray))]
    tensorflow = KERAS_2_AND_3 if any("tf-keras" in package for package in packages) else TF_PROOFS
    return Cell("{}.{}".format(*minor(ray)), ray, python, torch, packages, (PROOFS, *tensorflow))


def _in_ci(ray: str, more: str, *tensorflow: str) -> Cell:
    """The torch proofs of the shims that apply there, the table of renames, both examples, and `more`."""
    cell = whole(ray)
    packages = tuple(package for package in cell.packages if tensorflow or "tensorflow" not in package)
    return cell._replace(packages=packages, runs=(_torch(more), *tensorflow))


def _torch(more: str) -> str:
    return f"pytest -k 'proves or agree or example_runs or {more}'"


# The longest come first, so that two at a time end together.
CELLS = (
    _in_ci("2.10.0", "format_1 or test_saves", f"{PROOFS} --framework=tf2"),
    _in_ci("2.7.2", "test_adapters", "pytest --framework=tf2 -k 'bit_for_bit or dqn_whose'")._replace(
        python="3.7"
    ),
    _in_ci(
        "2.0.1",
        "test_env_api",
        f"{PROOFS} --framework=tf",
        "pytest --framework=tf -k 'whole_state or test_tensorflow or calls_numpy or stands_alone'",
    ),
    _in_ci("2.40.0", "value_targets or killed_in_a_save or test_inference"),
    _in_ci("2.34.0", "test_config_names"),
    _in_ci("2.4.0", "test_env_values"),
    _in_ci("2.2.0", "test_adapters"),
    Cell(  # The README's command has the other torch tests.
        "newest",
        None,
        "3.14",
        "2.*",
        (
            *("tensorflow", "tf-keras", "numpy<2.6"),  # TensorFlow 2.22 cannot be imported with a later one.
            *("pettingzoo", "pygame-ce", "gym-anytrading==1.3.2", "gym-minigrid==1.0.3"),
        ),
        (
            "pytest -k 'test_install or pettingzoo or published'",
            "pytest --framework=tf2 tests/test_keras_3.py",
        ),
    ),
)

# Scripts in `ray/rllib/examples`, with their arguments.
EXAMPLES = {
    "2.0.1": (
        *(
            f"{name}.py --stop-iters=1 --framework={framework}"
            for name, framework in {
                "action_masking": "torch",
                "autoregressive_action_dist": "torch",
                "batch_norm_model": "tf",
                "centralized_critic": "torch",
                "custom_env": "tf",
                "custom_metrics_and_callbacks": "torch",
                "custom_rnn_model": "tf",
                "custom_vector_env": "torch",
                "hierarchical_training": "torch",
                "multi_agent_custom_policy": "torch",
                "nested_action_spaces": "tf2",
                "parametric_actions_cartpole": "torch",
            }.items()
        ),
        "custom_observation_filters.py --stop-iters=1",
        "custom_torch_policy.py --stop-iters=1",
    ),
    "2.61.0": (
        *(
            f"{name}.py --stop-iters=1 --num-env-runners=0"
            for name in (
                "algorithms/vpg_custom_algorithm",
                "connectors/flatten_observations_dict_space",
                "connectors/mean_std_filtering",
                "connectors/prev_actions_prev_rewards",
                "envs/custom_gym_env",
                "learners/ppo_with_custom_loss_fn",
                "learners/separate_vf_lr_and_optimizer",
                "rl_modules/action_masking_rl_module",
                "rl_modules/custom_lstm_rl_module",
            )
        ),
        *(
            f"{name}.py --stop-iters=1 --num-env-runners=1 --num-agents=2"
            for name in (
                "envs/agents_act_in_sequence",
                "multi_agent/custom_heuristic_policy",
                "multi_agent/different_spaces_for_agents",
                "multi_agent/shared_encoder_cartpole",
            )
        ),
        # One runner needs about 60 s for its batch, which is RLlib's timeout.
        "multi_agent/two_step_game_with_grouped_agents.py --stop-iters=1 --num-env-runners=2 --num-agents=2",
    ),
}

# Files in `ray/rllib` of Ray 2.0.1.
# Its tests of multi-agent envs and nested observations import files that it lacks.
UPSTREAM_TESTS = (
    *(f"tests/test_{name}.py" for name in ("algorithm_imports", "catalog", "execution", "filters", "local")),
    *(f"tests/test_{name}.py" for name in ("lstm", "reproducibility", "timesteps", "vector_env")),
    "tests/test_checkpoint_restore.py -k 'ppo or dqn'",
    *(f"utils/tests/test_{name}.py" for name in ("check_env", "errors", "serialization")),
    "utils/replay_buffers/tests/test_multi_agent_prioritized_replay_buffer.py",
    "utils/replay_buffers/tests/test_prioritized_replay_buffer_replay_buffer_api.py",
)
