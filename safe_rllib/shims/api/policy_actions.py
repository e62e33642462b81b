"""Makes `compute_single_action` on the old stack act as the policy did while it sampled.

Symptom: a restored policy gives other actions than its algorithm: they lie in [-1, 1] despite
`unsquash_action=True`, or a Dict observation raises. A filtered run acts badly at inference.
Cause: a policy ignores those arguments and expects preprocessed observations. From Ray 2.3 to 2.56, the
algorithm's method leaves out the observation filter too.
Upstream: https://github.com/ray-project/ray/blob/master/rllib/policy/policy.py
"""

from typing import Any

import numpy as np

from safe_rllib.core import callers, releases
from safe_rllib.core.patcher import Args, Kwargs, Original, intercept
from safe_rllib.core.shim import Shim, Target
from safe_rllib.envs import spaces
from safe_rllib.shims.api._spelling import say_once

_STANDS_ALONE = "_safe_rllib_stands_alone"


def _filtered(policy: Any, observation: Any) -> Any:
    for observation_filter in releases.connector_filters(policy):
        say_once("compute_single_action() applies the observation filter, so give it the env's own values.")
        observation = observation_filter(observation, update=False)
    return observation


def _prepared(policy: Any, observation: Any) -> Any:
    """A flat array may have been filtered by the caller, unless the policy has no algorithm to do that."""
    from ray.rllib.models.preprocessors import get_preprocessor

    space = getattr(policy.observation_space, "original_space", None)
    is_nested = isinstance(observation, (dict, tuple))
    if space is not None and (is_nested or np.shape(observation) != policy.observation_space.shape):
        preprocessor = get_preprocessor(space)(space, policy.config["model"])
        return _filtered(policy, preprocessor.transform(spaces.fitted(observation, space)))
    return _filtered(policy, observation) if _STANDS_ALONE in vars(policy) else observation


def _act_as_policy(wrapped: Original, policy: Any, args: Args, kwargs: Kwargs) -> Any:
    from ray.rllib.utils.spaces import space_utils

    if kwargs["obs"] is not None and not callers.is_ray():
        kwargs["obs"] = _prepared(policy, kwargs["obs"])
    action, *rest = wrapped(**kwargs)
    if kwargs.get("unsquash_action") or kwargs.get("unsquash_actions"):
        action = space_utils.unsquash_action(action, policy.action_space_struct)
    elif kwargs.get("clip_action") or kwargs.get("clip_actions"):
        action = space_utils.clip_action(action, policy.action_space_struct)
    else:
        return (action, *rest)
    return (spaces.shift_back(action, policy.action_space), *rest)


def _load_policies(wrapped: Original, _: None, args: Args, kwargs: Kwargs) -> Any:
    loaded = wrapped(*args, **kwargs)
    for policy in loaded.values() if isinstance(loaded, dict) else [loaded]:
        setattr(policy, _STANDS_ALONE, True)
    return loaded


def _act_as_algorithm(wrapped: Original, algorithm: Any, args: Args, kwargs: Kwargs) -> Any:
    if algorithm.config.get("enable_env_runner_and_connector_v2", False):
        return wrapped(**kwargs)
    policy = algorithm.get_policy(kwargs["policy_id"])
    if policy is None:
        return wrapped(**kwargs)
    space = getattr(policy.observation_space, "original_space", None)
    kwargs["observation"] = spaces.fitted(
        kwargs["observation"], space if isinstance(kwargs["observation"], dict) else None
    )
    result = wrapped(**kwargs)
    if kwargs["state"] or kwargs["full_fetch"]:
        return (spaces.shift_back(result[0], policy.action_space), *result[1:])
    return spaces.shift_back(result, policy.action_space)


def _act_with_filter(wrapped: Original, algorithm: Any, args: Args, kwargs: Kwargs) -> Any:
    def act(act: Original, _: Any, args: Args, kwargs: Kwargs) -> Any:
        if "obs" in kwargs:
            return act(**{**kwargs, "obs": _filtered(policy, kwargs["obs"])})
        inputs = kwargs["input_dict"].copy()
        inputs["obs"] = _filtered(policy, inputs["obs"])
        return act(**{**kwargs, "input_dict": inputs})

    if algorithm.config.get("enable_env_runner_and_connector_v2", False):
        return wrapped(**kwargs)
    policy = algorithm.get_policy(kwargs["policy_id"])
    if policy is None or not releases.connector_filters(policy):
        return wrapped(**kwargs)
    with intercept(policy, "compute_single_action", act):
        return wrapped(**kwargs)


_ACT = "ray.rllib.algorithms.algorithm:Algorithm.compute_single_action"
_POLICY = "ray.rllib.policy.policy:Policy"

SHIM = Shim(
    name="policy_actions",
    summary="Makes the old stack's compute_single_action preprocess, filter and unsquash as sampling does.",
    corrects=True,
    targets=(
        Target(f"{_POLICY}.compute_single_action", _act_as_policy, ("obs",)),
        Target(f"{_POLICY}.from_checkpoint", _load_policies, since=(2, 1)),
        Target(_ACT, _act_with_filter, ("policy_id",), since=(2, 3), before=(2, 57)),
        Target(_ACT, _act_as_algorithm, ("observation", "policy_id", "state", "full_fetch")),
    ),
)
