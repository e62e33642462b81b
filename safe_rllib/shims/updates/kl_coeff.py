"""Holds the KL coefficient of PPO and APPO while updates are being skipped.

Symptom: after a stall `kl_coeff` is near zero or enormous, and the run does not recover.
Cause: a policy that does not move has a KL of zero, so RLlib halves the coefficient in every
iteration; and a bad batch has an infinite KL, which raises it.
Upstream: https://github.com/ray-project/ray/blob/master/rllib/policy/torch_mixins.py

RLlib compares the KL with its target and changes nothing if either is NaN. That is how we hold it.
"""

import math
from typing import Any, Optional

from safe_rllib.core.ledger import ledger_of, policy_id_of
from safe_rllib.core.patcher import Args, Kwargs, Original, View
from safe_rllib.core.shim import Shim, Target
from safe_rllib.core.verdict import Tally

_SEEN = "_safe_rllib_kl_seen"


def should_hold(recent: Tally, kl: Optional[float]) -> bool:
    """Whether the KL measured over the `recent` updates tells of their faults, not of the policy."""
    return recent.is_stalled or (recent.skips > 0 and kl is not None and not math.isfinite(kl))


def _since_last_call(owner: Any, policy_id: str) -> Tally:
    now, seen = ledger_of(owner).lifetime[policy_id], vars(owner).setdefault(_SEEN, {})
    updates, skips = seen.get(policy_id, (0, 0))
    seen[policy_id] = now.updates, now.skips
    return Tally(now.updates - updates, now.skips - skips)


def _given_kl(wrapped: Original, owner: Any, args: Args, kwargs: Kwargs) -> Any:
    policy_id = kwargs.get("module_id") or policy_id_of(owner)
    hold = should_hold(_since_last_call(owner, policy_id), kwargs["sampled_kl"])
    return wrapped(**{**kwargs, "sampled_kl": math.nan} if hold else kwargs)


def _given_kls(wrapped: Original, learner: Any, args: Args, kwargs: Kwargs) -> Any:
    name = "sampled_kls" if "sampled_kls" in kwargs else "sampled_kl_values"
    module_id, kls = kwargs["module_id"], kwargs[name]
    hold = should_hold(_since_last_call(learner, module_id), kls.get(module_id))
    return wrapped(**{**kwargs, name: {**kls, module_id: math.nan}} if hold else kwargs)


def _given_config(wrapped: Original, learner: Any, args: Args, kwargs: Kwargs) -> Any:
    hold = should_hold(_since_last_call(learner, kwargs["module_id"]), kwargs.get("kl_loss"))
    return wrapped(**{**kwargs, "config": View(kwargs["config"], kl_target=math.nan)} if hold else kwargs)


_PARAMETERS = {
    _given_kl: ("sampled_kl",),
    _given_kls: ("module_id",),
    _given_config: ("module_id", "config"),
}
_PPO_TORCH = "algorithms.ppo.torch.ppo_torch_learner:PPOTorchLearner."
_PPO_TF = "algorithms.ppo.tf.ppo_tf_learner:PPOTfLearner."
_APPO_TORCH = "algorithms.appo.torch.appo_torch_learner:APPOTorchLearner._update_module_kl_coeff"
_APPO_TF = "algorithms.appo.tf.appo_tf_learner:APPOTfLearner._update_module_kl_coeff"
_PPO_BASE = "algorithms.ppo.ppo_base_learner:PPOBaseLearner."

SHIM = Shim(
    name="kl_coeff",
    summary="Holds the KL coefficient of PPO and APPO while updates are being skipped.",
    targets=tuple(
        Target(f"ray.rllib.{path}", wrapper, _PARAMETERS[wrapper], since, before, needs)
        for path, wrapper, since, before, needs in (
            ("policy.torch_mixins:KLCoeffMixin.update_kl", _given_kl, (2, 0), None, "torch"),
            ("policy.tf_mixins:KLCoeffMixin.update_kl", _given_kl, (2, 0), None, "tensorflow"),
            (_PPO_BASE + "additional_update_per_module", _given_kls, (2, 4), (2, 5), None),
            (_PPO_TORCH + "additional_update_per_module", _given_kls, (2, 5), (2, 6), "torch"),
            (_PPO_TORCH + "additional_update_for_module", _given_kls, (2, 6), (2, 32), "torch"),
            (_PPO_TORCH + "_update_module_kl_coeff", _given_config, (2, 32), None, "torch"),
            (_PPO_TF + "additional_update_per_module", _given_kls, (2, 5), (2, 6), "tensorflow"),
            (_PPO_TF + "additional_update_for_module", _given_kls, (2, 6), (2, 32), "tensorflow"),
            (_PPO_TF + "_update_module_kl_coeff", _given_config, (2, 32), (2, 38), "tensorflow"),
            (_APPO_TORCH, _given_kl, (2, 5), (2, 32), "torch"),
            (_APPO_TORCH, _given_config, (2, 32), None, "torch"),
            (_APPO_TF, _given_kls, (2, 4), (2, 5), "tensorflow"),
            (_APPO_TF, _given_kl, (2, 5), (2, 32), "tensorflow"),
            (_APPO_TF, _given_config, (2, 32), (2, 38), "tensorflow"),
        )
    ),
)
