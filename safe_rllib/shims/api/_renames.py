"""The table of settings that Ray has renamed, moved, removed or added. It is read in both directions."""

from typing import Any, Dict, NamedTuple, Optional, Tuple

from safe_rllib.core.releases import OLDEST, Release

# Each row is one setting, with its spelling by the first release that has it: "method.keyword", followed by
# "=attribute" where the config keeps it under another name. Rows under NEVER are names for dicts only.
NEVER: Release = (99, 0)
RENAMES: Tuple[Dict[Release, str], ...] = (
    {
        (2, 0): "rollouts.num_rollout_workers=num_workers",
        (2, 2): "rollouts.num_rollout_workers",
        (2, 20): "env_runners.num_env_runners",
    },
    {(2, 0): "rollouts.num_envs_per_worker", (2, 20): "env_runners.num_envs_per_env_runner"},
    {
        (2, 0): "rollouts.validate_workers_after_construction",
        (2, 20): "env_runners.validate_env_runners_after_construction",
    },
    {
        (2, 0): "rollouts.synchronize_filter=synchronize_filters",
        (2, 6): "rollouts.update_worker_filter_stats",
    },
    {(2, 0): "exploration.explore", (2, 20): "env_runners.explore"},
    {(2, 0): "exploration.exploration_config", (2, 20): "env_runners.exploration_config"},
    {(2, 0): "resources.num_cpus_per_worker", (2, 23): "env_runners.num_cpus_per_env_runner"},
    {(2, 0): "resources.num_gpus_per_worker", (2, 23): "env_runners.num_gpus_per_env_runner"},
    {(2, 0): "resources.custom_resources_per_worker", (2, 23): "env_runners.custom_resources_per_env_runner"},
    {
        (2, 0): "resources.num_cpus_for_local_worker",
        (2, 23): "resources.num_cpus_for_main_process",
        NEVER: "resources.num_cpus_for_driver",
    },
    {(2, 4): "resources.num_learner_workers", (2, 23): "learners.num_learners"},
    {(2, 4): "resources.num_cpus_per_learner_worker", (2, 23): "learners.num_cpus_per_learner"},
    {(2, 4): "resources.num_gpus_per_learner_worker", (2, 23): "learners.num_gpus_per_learner"},
    {(2, 4): "resources.local_gpu_idx", (2, 23): "learners.local_gpu_idx"},
    {
        (2, 10): "training.learner_connector=_learner_connector",
        (2, 55): "learners.learner_connector=_learner_connector",
    },
    {(2, 5): "training.learner_class=_learner_class", (2, 55): "learners.learner_class=_learner_class"},
    {(2, 33): "training.learner_config_dict", (2, 55): "learners.learner_config_dict"},
    {(2, 0): "evaluation.evaluation_num_workers", (2, 20): "evaluation.evaluation_num_env_runners"},
    {(2, 0): "rollouts.ignore_worker_failures", (2, 20): "fault_tolerance.ignore_env_runner_failures"},
    {
        (2, 0): "rollouts.recreate_failed_workers",
        (2, 4): "fault_tolerance.recreate_failed_workers",
        (2, 20): "fault_tolerance.recreate_failed_env_runners",
        (2, 39): "fault_tolerance.restart_failed_env_runners",
    },
    {
        (2, 0): "rollouts.restart_failed_sub_environments",
        (2, 4): "fault_tolerance.restart_failed_sub_environments",
    },
    {
        (2, 0): "rollouts.num_consecutive_worker_failures_tolerance",
        (2, 4): "fault_tolerance.num_consecutive_worker_failures_tolerance",
        (2, 20): "fault_tolerance.num_consecutive_env_runner_failures_tolerance",
    },
    {
        (2, 3): "rollouts.worker_health_probe_timeout_s",
        (2, 4): "fault_tolerance.worker_health_probe_timeout_s",
        (2, 20): "fault_tolerance.env_runner_health_probe_timeout_s",
    },
    {
        (2, 3): "rollouts.worker_restore_timeout_s",
        (2, 4): "fault_tolerance.worker_restore_timeout_s",
        (2, 20): "fault_tolerance.env_runner_restore_timeout_s",
    },
    {
        (2, 4): "fault_tolerance.max_num_worker_restarts",
        (2, 20): "fault_tolerance.max_num_env_runner_restarts",
    },
    {
        (2, 4): "fault_tolerance.delay_between_worker_restarts_s",
        (2, 20): "fault_tolerance.delay_between_env_runner_restarts_s",
    },
    {(2, 0): "training.num_sgd_iter", (2, 38): "training.num_epochs"},
    {(2, 0): "training.sgd_minibatch_size", (2, 38): "training.minibatch_size"},
    {(2, 10): "training.mini_batch_size_per_learner", (2, 38): "training.minibatch_size"},
    {(2, 0): "training.shuffle_sequences", (2, 38): "training.shuffle_batch_per_epoch"},
    {
        (2, 0): "training.max_requests_in_flight_per_sampler_worker",
        (2, 38): "env_runners.max_requests_in_flight_per_env_runner",
    },
    {
        (2, 12): "rl_module.model_config_dict=_model_config_dict",
        (2, 38): "rl_module.model_config=_model_config",
    },
    {
        (2, 6): "multi_agent.algorithm_config_overrides_per_module",
        (2, 35): "rl_module.algorithm_config_overrides_per_module",
    },
    {(2, 0): "reporting.min_sample_timesteps_per_iteration", NEVER: "reporting.timesteps_per_iteration"},
    {(2, 0): "reporting.min_time_s_per_iteration", NEVER: "reporting.min_iter_time_s"},
    {(2, 0): "reporting.metrics_num_episodes_for_smoothing", NEVER: "reporting.metrics_smoothing_episodes"},
    {(2, 0): "reporting.metrics_episode_collection_timeout_s", NEVER: "reporting.collect_metrics_timeout"},
)

# These three are one method. Whichever is called, its keywords go to the one that this release has.
SAMPLING_METHODS = ("rollouts", "exploration", "env_runners")
SAMPLING_METHOD = {(2, 0): "rollouts", (2, 20): "env_runners"}
BUILD_METHOD = {(2, 0): "build", (2, 41): "build_algo"}
# The first release with each method that 2.0 lacks.
ADDED_METHODS = {"rl_module": (2, 3), "fault_tolerance": (2, 4), "api_stack": (2, 21), "learners": (2, 23)}
# Where a config's dict form has another name for an attribute.
DICT_KEYS: Dict[Release, Dict[str, str]] = {
    (2, 0): {"num_cpus_for_local_worker": "num_cpus_for_driver"},
    (2, 2): {},
}

# The switches for RLModules and Learners, and then for EnvRunners.
STACK_SWITCHES: Dict[Release, Tuple[str, ...]] = {
    (2, 0): (),
    (2, 4): ("training._enable_learner_api", "rl_module._enable_rl_module_api"),
    (2, 9): ("experimental._enable_new_api_stack",),
    (2, 21): ("api_stack.enable_rl_module_and_learner", "api_stack.enable_env_runner_and_connector_v2"),
}

ANY: Tuple[Any, ...] = (...,)


class Gap(NamedTuple):
    """The releases that lack a setting, the values that mean what those do anyway, and what else to write."""

    since: Release
    before: Release
    harmless: Tuple[Any, ...] = ()
    advice: str = "Remove it."


def _removed(since: Release, *harmless: Any, advice: str = "Remove it.") -> Gap:
    return Gap(since, NEVER, harmless, advice)


def _added(release: Release, *harmless: Any, advice: Optional[str] = None) -> Gap:
    return Gap(OLDEST, release, harmless, advice or "Remove it, or upgrade to Ray {}.{}.".format(*release))


GAPS = {
    "soft_horizon": _removed((2, 3), False, advice="Have the env's reset() carry on where it stood."),
    "no_done_at_end": _removed((2, 3), False, advice="Have the env's step() return truncated=True."),
    "policy_map_cache": _removed((2, 3), None),
    "vtrace_drop_last_ts": _removed((2, 6), False),
    "sample_async": _removed((2, 9), False, advice="To sample while learning, use APPO or IMPALA."),
    "_disable_execution_plan_api": _removed((2, 10), True, advice="Override training_step()."),
    "enable_async_evaluation": _removed((2, 11), False, advice="Set evaluation_parallel_to_training=True."),
    "auto_wrap_old_gym_envs": _removed((2, 20), *ANY),
    "disable_env_checking": Gap((2, 20), (2, 36), ANY),
    "always_attach_evaluation_results": _removed((2, 32), True),
    "after_train_step": _removed((2, 32), None, advice="Use the callback on_train_result."),
    "enable_connectors": _removed((2, 39), True, advice="Remove it: connectors are always on."),
    "env_task_fn": _removed((2, 41), None, advice="Set the task in the callback on_train_result."),
    "num_aggregation_workers": _removed((2, 41), 0, advice="Set num_aggregator_actors_per_learner."),
    "logger_config": _removed((2, 55), None, advice="Give Tune a LoggerCallback."),
    "logger_creator": _removed((2, 55), None, advice="Give Tune a LoggerCallback."),
    "vf_share_layers": _removed((2, 1), advice="Write model={'vf_share_layers': ...}."),
    "buffer_size": _removed(OLDEST, advice="Write replay_buffer_config={'capacity': ...}."),
    "learning_starts": _removed(OLDEST, advice="Write num_steps_sampled_before_learning_starts."),
    "evaluation_num_episodes": _removed(OLDEST, advice="Write evaluation_duration."),
    "num_learners": _added((2, 4), 0, 1),
    "num_cpus_per_learner": _added((2, 4), 1, "auto"),
    "grad_clip_by": _added((2, 5), "global_norm"),
    "env_to_module_connector": _added((2, 10), None, advice="Wrap the env, or set observation_filter."),
    "module_to_env_connector": _added((2, 10), None, advice="Wrap the env."),
    "learner_connector": _added((2, 10), None),
    "rl_module_spec": _added((2, 4), None, advice="Write model={'custom_model': ...}."),
    "sample_timeout_s": _added((2, 11), *ANY),
    "log_gradients": _added((2, 38), False),
    "gym_env_vectorize_mode": _added((2, 41), "sync", "SYNC", advice="Set remote_worker_envs=True."),
    "create_local_env_runner": _added((2, 45), True),
}

# Settings that a release lacks, but that another shim carries out. The config keeps them as attributes.
KEPT = {
    "horizon": _removed((2, 3)),
    "num_steps_sampled_before_learning_starts": _added((2, 1)),
    "num_gpus_per_learner": _added((2, 4)),
    "train_batch_size_per_learner": _added((2, 10)),
    "model_config": _added((2, 12)),
    "epsilon": _added((2, 12)),
    "actor_lr": _added((2, 36)),
    "critic_lr": _added((2, 36)),
    "alpha_lr": _added((2, 36)),
}
