"""Usage: python benchmarks/checks.py

Times the gradient check against RLlib's scans, and the statistics merge against stock `finalize`.
Each ratio is the median over interleaved rounds.
"""

import statistics
import time
from typing import Any, Callable, Dict

import numpy as np
import torch
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.utils.metrics.learner_info import LearnerInfoBuilder

import safe_rllib
from safe_rllib.core.patcher import intercept
from safe_rllib.shims.updates import _torch
from safe_rllib.shims.updates._diagnosis import is_sound


def seconds(work: Callable[[], Any], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    return (time.perf_counter() - start) / repeats


def report(title: str, rounds: Any) -> None:
    stock, ours = (statistics.median(times) * 1e6 for times in zip(*rounds))
    ratio = statistics.median(stock / ours for stock, ours in rounds)
    print(f"{title:44} stock {stock:9.2f} us   ours {ours:8.2f} us   {ratio:5.1f} times as fast")


def gradient_check(title: str, hiddens: Any, repeats: int) -> None:
    """RLlib's scans are what its `apply_gradients` costs with them on, less what it costs with them off."""
    import gymnasium

    env = gymnasium.make("CartPole-v1")
    config = PPOConfig().environment("CartPole-v1").rl_module(model_config={"fcnet_hiddens": hiddens})
    learner = config.build_learner(env=env)
    gradients = {parameter: torch.randn_like(parameter) for parameter in learner._params.values()}

    def apply(scans: bool) -> float:
        vars(learner.config)["torch_skip_nan_gradients"] = not scans
        return seconds(lambda: learner.apply_gradients(gradients), repeats)

    def check() -> None:
        assert is_sound(_torch.to_host([_torch.measure(list(gradients.values()))]))

    with intercept(learner.get_optimizer(), "step", _torch.do_nothing):
        rounds = [(apply(scans=True) - apply(scans=False), seconds(check, repeats)) for _ in range(15)]
    report(f"{title} ({sum(p.numel() for p in gradients):,} parameters)", rounds)


def ppo_result(random: Any) -> Dict[str, Any]:
    names = "cur_kl_coeff cur_lr total_loss policy_loss vf_loss vf_explained_var kl entropy grad_gnorm"
    stats = {name: np.array(random.normal(), np.float32) for name in names.split()}
    return {"learner_stats": stats, "model": {}, "custom_metrics": {}, "num_agent_steps_trained": 128}


def merge(count: int) -> None:
    builder, random = LearnerInfoBuilder(), np.random.default_rng(0)
    for _ in range(count):
        builder.add_learn_on_batch_results(ppo_result(random))
    rounds, repeats = [], max(1, 1000 // count)
    for _ in range(15):
        stock = seconds(builder.finalize, repeats)
        safe_rllib.safe_config()
        rounds.append((stock, seconds(builder.finalize, repeats)))
        safe_rllib.uninstall()
    report(f"Merge of {count:,} results", rounds)


if __name__ == "__main__":
    torch.set_num_threads(1)
    gradient_check("Check, default PPO", [256, 256], repeats=200)
    gradient_check("Check, large", [2240, 2240], repeats=5)
    for count in (1000, 10, 1):
        merge(count)
