"""The jobs that `training.py` times. But for `default`, their iterations are short, to allow many rounds."""

from typing import Any, Dict, NamedTuple, Optional

import numpy as np
from ray.rllib.env.multi_agent_env import make_multi_agent

from safe_rllib.demo import toy


class Workload(NamedTuple):
    algorithm: str
    stack: str
    settings: Dict[str, Any]
    model: Optional[Dict[str, Any]] = None
    framework: str = "torch"
    is_tuned: bool = False


class Camera(toy.Chase):
    def __init__(self, env_config: Any = None) -> None:
        super().__init__(env_config)
        self.observation_space = toy.gym.spaces.Box(0, 1, (84, 84, 3), np.float32)

    def _jump(self) -> Any:
        return np.full((84, 84, 3), abs(super()._jump()[0]), np.float32)


def batch(rows: int, workers: int = 0, **more: Any) -> Dict[str, Any]:
    return {"workers": workers, "train_batch_size": rows, "rollout_fragment_length": rows, **more}


def agents(count: int, rows: int) -> Dict[str, Any]:
    """Each agent has a policy of its own."""
    return batch(
        rows,
        minibatch=rows,
        epochs=4,
        env=make_multi_agent(toy.Chase),
        env_config={"num_agents": count},
        policies={f"p{agent}" for agent in range(count)},
        policy_mapping_fn=lambda agent, *_, **__: f"p{agent}",
    )


def replay(steps: int, stack: str) -> Dict[str, Any]:
    old = {"type": "MultiAgentReplayBuffer", "capacity": 50_000}
    buffer = {"replay_buffer_config": old} if stack == "old" and toy.RAY >= (2, 40) else {}
    return {
        "min_sample_timesteps_per_iteration": steps,
        "num_steps_sampled_before_learning_starts": steps,
        **buffer,
    }


ASYNCHRONOUS = {"workers": 0, "min_sample_timesteps_per_iteration": 500}
ASYNCHRONOUS_REMOTE = {**ASYNCHRONOUS, "workers": 1}
LARGE = {"fcnet_hiddens": [1536, 1536]}


def on(stack: str) -> Dict[str, Workload]:
    return {
        "ppo": Workload("PPO", stack, batch(256)),
        "remote": Workload("PPO", stack, batch(256, workers=1)),
        "tune": Workload("PPO", stack, batch(256), is_tuned=True),
        "images": Workload("PPO", stack, batch(32, env=Camera, minibatch=32, epochs=2)),
        "large": Workload("PPO", stack, batch(128, epochs=4), LARGE),
        "2-policies": Workload("PPO", stack, agents(2, 128)),
        "20-policies": Workload("PPO", stack, agents(20, 16)),
        "appo": Workload("APPO", stack, ASYNCHRONOUS),
        "remote-appo": Workload("APPO", stack, ASYNCHRONOUS_REMOTE),
        "impala": Workload("IMPALA", stack, ASYNCHRONOUS),
        "dqn": Workload("DQN", stack, replay(40, stack)),
        "sac": Workload("SAC", stack, replay(10, stack)),
    }


WORKLOADS = {
    "default": Workload("PPO", "new", {}),
    **{f"{name}-{stack}": own for stack in ("new", "old") for name, own in on(stack).items()},
    **{
        f"{name}-{framework}": on("old")[name]._replace(framework=framework)
        for name in ("ppo", "dqn", "sac")
        for framework in ("tf", "tf2-traced")
    },
    **{f"{name}-tf": on("old")[name]._replace(framework="tf") for name in ("appo", "impala")},
    # With no remote worker, stock RLlib's sampling disturbs the learner thread while that is being traced.
    "remote-appo-tf2-traced": Workload("APPO", "old", ASYNCHRONOUS_REMOTE, framework="tf2-traced"),
    "remote-impala-tf2-traced": Workload("IMPALA", "old", ASYNCHRONOUS_REMOTE, framework="tf2-traced"),
    "ppo-tf2": Workload("PPO", "old", batch(32, minibatch=32, epochs=8), framework="tf2"),
    "ppo-tf2-learner": Workload(
        "PPO", "new", batch(256, envs=16, rollout_fragment_length=16, epochs=10), framework="tf2-traced"
    ),
}
