"""The names that Ray has moved or removed, for the shim `imports`."""

from typing import Any, Dict, Tuple

from safe_rllib.core.releases import Release

AGENTS, ALGORITHMS = "ray.rllib.agents", "ray.rllib.algorithms"
_MODULES = "ray.rllib.core.rl_module"
_WORKER_SET = "ray.rllib.evaluation.worker_set.WorkerSet"
_ENV_RUNNER_GROUP = "ray.rllib.env.env_runner_group.EnvRunnerGroup"

# Each row holds the paths of one thing. A path that this release lacks resolves to the first that it has.
MOVES = (
    (f"{ALGORITHMS}.algorithm.Algorithm", f"{AGENTS}.Trainer", f"{AGENTS}.trainer.Trainer"),
    (
        f"{ALGORITHMS}.algorithm_config.AlgorithmConfig",
        f"{AGENTS}.TrainerConfig",
        f"{AGENTS}.trainer_config.TrainerConfig",
    ),
    ("ray.tune.registry.get_trainable_cls", f"{AGENTS}.registry.get_trainer_class"),
    (f"{ALGORITHMS}.impala.IMPALA", f"{ALGORITHMS}.impala.Impala", f"{AGENTS}.impala.ImpalaTrainer"),
    (
        f"{ALGORITHMS}.impala.IMPALAConfig",
        f"{ALGORITHMS}.impala.ImpalaConfig",
        f"{AGENTS}.impala.ImpalaConfig",
    ),
    *((f"{ALGORITHMS}.{name}.DEFAULT_CONFIG",) for name in ("ppo", "appo", "impala", "dqn", "sac")),
    (f"{ALGORITHMS}.callbacks.DefaultCallbacks", "ray.rllib.callbacks.callbacks.RLlibCallback"),
    (
        "ray.rllib.evaluation.episode_v2.EpisodeV2",
        "ray.rllib.evaluation.episode.Episode",
        "ray.rllib.evaluation.Episode",
        "ray.rllib.evaluation.episode.MultiAgentEpisode",
        "ray.rllib.evaluation.MultiAgentEpisode",
    ),
    (_ENV_RUNNER_GROUP, _WORKER_SET),
    (f"{_MODULES}.rl_module.RLModuleSpec", f"{_MODULES}.rl_module.SingleAgentRLModuleSpec"),
    (f"{_MODULES}.multi_rl_module.MultiRLModuleSpec", f"{_MODULES}.marl_module.MultiAgentRLModuleSpec"),
    (f"{_MODULES}.multi_rl_module.MultiRLModule", f"{_MODULES}.marl_module.MultiAgentRLModule"),
    ("builtins.dict", f"{_MODULES}.default_model_config.DefaultModelConfig"),
    *((f"ray.air.{name}", f"ray.tune.{name}") for name in ("RunConfig", "CheckpointConfig", "FailureConfig")),
)

# Classes that are still there, but raise when they are used.
STUBS: Dict[Release, Dict[str, str]] = {(2, 0): {}, (2, 21): {_WORKER_SET: _ENV_RUNNER_GROUP}}

# Modules of `ray.rllib.agents` that are still there, but raise when they are imported.
DEAD_MODULES: Dict[Release, Tuple[str, ...]] = {
    (2, 0): (),
    (2, 1): (
        *("a3c", "alpha_star", "ars", "bandit", "callbacks", "cql", "ddpg", "dqn", "dreamer", "es", "impala"),
        *("maddpg", "maml", "marwil", "mbmpo", "mock", "pg", "qmix", "sac", "slateq", "trainer_config"),
        "ppo",  # Only its DEFAULT_CONFIG raises.
    ),
    (2, 4): (),
}

CONSTANTS: Dict[str, Any] = {
    "ray.rllib.utils.metrics.ENV_RUNNER_RESULTS": "env_runners",
    "ray.rllib.utils.metrics.EVALUATION_RESULTS": "evaluation",
    "ray.rllib.utils.metrics.LEARNER_RESULTS": "learners",
    **{
        f"ray.rllib.utils.metrics.{key.upper()}": key
        for key in (
            *(f"episode_{what}_{how}" for what in ("return", "len") for how in ("mean", "min", "max")),
            "num_env_steps_sampled_lifetime",
            "num_episodes_lifetime",
        )
    },
}

# The last release in which each algorithm works.
REMOVED: Dict[str, Release] = {
    **dict.fromkeys(("a2c", "a3c", "alpha_star", "alpha_zero", "apex_ddpg", "apex_dqn", "ars"), (2, 8)),
    **dict.fromkeys(("bandit", "crr", "ddpg", "ddppo", "dreamer", "dt", "es", "leela_chess_zero"), (2, 8)),
    **dict.fromkeys(("maddpg", "maml", "mbmpo", "qmix", "r2d2", "slateq", "td3"), (2, 8)),
    **dict.fromkeys(("pg", "simple_q"), (2, 10)),
}
