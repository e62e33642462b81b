"""Refuses, at build time, a PPO minibatch that is too short for a recurrent policy's sequences.

Symptom: "cannot reshape tensor of 0 elements" or "KeyError: 'state_in'", but only once `train()` runs.
Cause: minibatches are cut at the ends of sequences, so one that is shorter than a sequence holds nothing.
Upstream: https://github.com/ray-project/ray/blob/master/rllib/utils/sgd.py
"""

from typing import Any, Dict

from safe_rllib.core import releases
from safe_rllib.core.errors import ConfigError
from safe_rllib.core.patcher import Args, Kwargs, Original
from safe_rllib.core.shim import Shim, Target


def _sequence_lengths(worker: Any) -> Dict[str, int]:
    """`max_seq_len`, for each recurrent policy or module."""
    policies = releases.loaded_policies(worker).items()
    lengths = {
        id_: policy.config["model"]["max_seq_len"] for id_, policy in policies if policy.is_recurrent()
    }
    module = vars(worker).get("module")
    for id_, part in getattr(
        module, "_rl_modules", {} if module is None else {"default_policy": module}
    ).items():
        if part.is_stateful():
            lengths[id_] = (getattr(part, "model_config", None) or {}).get("max_seq_len", 0)
    return lengths


def _check(algorithm: Any) -> None:
    config = algorithm.config
    minibatch = releases.setting(config, "minibatch_size")
    trained = (
        config["multiagent"].get("policies_to_train")
        if isinstance(config, dict)
        else config.policies_to_train
    )
    for worker in releases.local_workers(algorithm)[:1]:
        # The old stack's simple optimizer cuts minibatches in a way that needs one row to spare.
        spare = config["simple_optimizer"] is True and vars(algorithm).get("learner_group") is None
        for policy_id, length in _sequence_lengths(worker).items():
            is_trained = trained is None or callable(trained) or policy_id in trained
            if is_trained and minibatch and minibatch < length + spare:
                raise ConfigError(
                    f"A minibatch of {minibatch} rows is too short for the recurrent policy {policy_id!r}, "
                    f"whose max_seq_len is {length}. Raise the minibatch size to {length + spare} or more, "
                    f"or lower max_seq_len to {minibatch - spare} or less."
                )


def _build(wrapped: Original, algorithm: Any, args: Args, kwargs: Kwargs) -> None:
    from ray.rllib.algorithms.ppo import PPO

    wrapped(*args, **kwargs)
    if isinstance(algorithm, PPO):
        try:
            _check(algorithm)
        except ConfigError:
            algorithm.stop()
            raise


SHIM = Shim(
    name="batch_settings",
    summary="Refuses, at build time, a PPO minibatch that is too short for a recurrent policy's sequences.",
    targets=(Target("ray.rllib.algorithms.algorithm:Algorithm.__init__", _build),),
)
