"""A task that PPO learns in seconds, and one way to configure it on every Ray release."""

from typing import Any, Dict, Optional

import numpy as np

from safe_rllib.core import releases

RAY = releases.installed()
USES_GYMNASIUM = releases.uses_gymnasium()
gym: Any = releases.env_library()

EPISODE_LENGTH = 10

# Settings that Ray has renamed, newest name first.
_RENAMED = {
    "workers": ("num_env_runners", "num_rollout_workers", "num_workers"),
    "evaluation_workers": ("evaluation_num_env_runners", "evaluation_num_workers"),
    "worker_cpus": ("num_cpus_per_env_runner", "num_cpus_per_worker"),
    "worker_resources": ("custom_resources_per_env_runner", "custom_resources_per_worker"),
    "restart_workers": (
        "restart_failed_env_runners",
        "recreate_failed_env_runners",
        "recreate_failed_workers",
    ),
    "restart_delay": ("delay_between_env_runner_restarts_s", "delay_between_worker_restarts_s"),
    "most_restarts": ("max_num_env_runner_restarts", "max_num_worker_restarts"),
    "envs": ("num_envs_per_env_runner", "num_envs_per_worker"),
    "learners": ("num_learners", "num_learner_workers"),
    "learner_class": ("_learner_class", "learner_class"),
    "minibatch": ("sgd_minibatch_size", "minibatch_size"),
    "epochs": ("num_epochs", "num_sgd_iter"),
}
_LEARNER_FLAGS = (
    "enable_rl_module_and_learner",
    "_enable_new_api_stack",
    "_enable_learner_api",
    "_enable_rl_module_api",
)
_DEPRECATED = -1


class Chase(gym.Env):  # type: ignore[misc]
    """Point at a target that jumps about. An episode returns about -9 at random, and 0 at best.

    `env_config["fault"]` is called as `fault(env, observation, reward)` and returns the last two.
    """

    def __init__(self, env_config: Optional[Dict[str, Any]] = None) -> None:
        self.env_config = {} if env_config is None else env_config
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
        self.action_space = gym.spaces.Box(-1.0, 1.0, (2,), np.float32)
        self.random = np.random.default_rng(self.env_config.get("seed", 0))
        self.total_steps = self.episode_steps = 0

    def reset(self, *, seed: Optional[int] = None, options: Any = None) -> Any:
        self.episode_steps = 0
        return (self._jump(), {}) if USES_GYMNASIUM else self._jump()

    def step(self, action: Any) -> Any:
        self.total_steps += 1
        self.episode_steps += 1
        reward = -float(np.abs(action - self.target).mean())
        observation = self._jump()
        if "fault" in self.env_config:
            observation, reward = self.env_config["fault"](self, observation, reward)
        is_over = self.episode_steps == self.env_config.get("length", EPISODE_LENGTH)
        return (
            (observation, reward, is_over, False, {})
            if USES_GYMNASIUM
            else (observation, reward, is_over, {})
        )

    def _jump(self) -> Any:
        self.target = self.random.uniform(-1, 1, 2).astype(np.float32)
        return self.target.copy()


def configure(config: Any, *, new_stack: bool, **settings: Any) -> Any:
    """Set attributes of `config`, each under the name that this release has for it.

    Before Ray 2.38, the new stack means Learners that are fed by the old stack's workers.
    """
    for flag in _LEARNER_FLAGS:
        if _has(config, flag):
            setattr(config, flag, new_stack)
    if _has(config, "enable_env_runner_and_connector_v2"):
        config.enable_env_runner_and_connector_v2 = new_stack and RAY >= (2, 38)
    if new_stack:
        config.exploration_config = {}
    elif not config.exploration_config:  # Where the new stack is the default, it has been put aside.
        config.exploration_config = vars(config).get("_prior_exploration_config") or {
            "type": "StochasticSampling"
        }
    for name, value in settings.items():
        known = [spelling for spelling in _RENAMED.get(name, ()) if _has(config, spelling)]
        setattr(config, known[0] if known else name, value)
    return config


def _has(config: Any, name: str) -> bool:
    return bool(vars(config).get(name, _DEPRECATED) != _DEPRECATED)


def mean_return(result: Dict[str, Any]) -> float:
    episodes = result.get("env_runners", result)
    return float(episodes.get("episode_return_mean", episodes.get("episode_reward_mean", np.nan)))
