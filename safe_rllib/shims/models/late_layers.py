"""Lets a TensorFlow model build its layers on their first call, and names a line that makes one in each.

Symptom: "Detected a variable being created during an eager forward pass", or in a static graph
"Could not find variable".
Cause: RLlib forbids new variables in every pass, even in the one that it runs on dummy data to set the
policy up. Allowing them there takes no extra pass, so a model that was fine is not touched. A static
graph initializes its variables before it first calls `value_function`.
Upstream: https://github.com/ray-project/ray/blob/master/rllib/policy/eager_tf_policy.py
"""

import contextvars
from typing import Any, List, Optional, Tuple

from safe_rllib.core import frameworks
from safe_rllib.core.errors import ModelError
from safe_rllib.core.ledger import policy_id_of
from safe_rllib.core.patcher import Args, Kwargs, Original, intercept
from safe_rllib.core.shim import Shim, Target
from safe_rllib.shims.models import _findings, _parts, _passes, _tape
from safe_rllib.shims.models._passes import Site

_made_in_setup: "contextvars.ContextVar[Optional[List[Tuple[Any, Site]]]]" = contextvars.ContextVar(
    "made", default=None
)


def _create_variable(wrapped: Original, _: None, args: Args, kwargs: Kwargs) -> Any:
    made, site = _made_in_setup.get(), _passes.site_in_pass() or Site()
    if made is not None:
        made.append((kwargs.pop("next_creator")(**kwargs), site))
        return made[-1][0]
    try:
        return wrapped(**kwargs)
    except ValueError as error:
        raise ModelError(
            f"A layer or variable {_findings.made_in_pass(site).text} If it is kept, but is in a branch "
            "that RLlib's dummy batch does not take, call its build() in __init__."
        ) from error


def _set_up(wrapped: Original, policy: Any, args: Args, kwargs: Kwargs) -> None:
    made: List[Tuple[Any, Site]] = []
    token = _made_in_setup.set(made)
    try:
        wrapped(*args, **kwargs)
        if made:
            _build_target_network(policy)
    finally:
        _made_in_setup.reset(token)
    if made:
        _refuse_lost_variables(policy, made)


def _build_target_network(policy: Any) -> None:
    """Only the loss calls it, and an evaluation worker has none."""
    model, target = policy.model, vars(policy).get("target_model")
    if target is None or len(frameworks.listed(target.variables)) >= len(frameworks.listed(model.variables)):
        return
    timestep = policy.global_timestep.numpy()
    policy.model, policy._no_tracing = target, True
    policy.compute_actions_from_input_dict(policy._dummy_batch, explore=False)
    policy.model, policy._no_tracing = model, False
    policy.global_timestep.assign(timestep)


def _refuse_lost_variables(policy: Any, made: List[Tuple[Any, Site]]) -> None:
    """Setting up calls the model several times, so it has dropped any layer that each call makes anew."""
    models = {name: vars(policy).get(name) for name in ("model", "target_model")}
    held = _findings.ids(part.value for part in _parts.walk(models, _tape.is_layer))
    for variable, site in made:
        if variable.trainable and id(variable) not in held:
            raise ModelError(
                f"In the model of policy {policy_id_of(policy)!r}, the variable {variable.name!r} "
                f"{_findings.made_in_pass(site).text}"
            )


def _set_up_graph(wrapped: Original, policy: Any, args: Args, kwargs: Kwargs) -> None:
    variables = frameworks.tensorflow().compat.v1.global_variables

    def extra_outputs(build: Original, *_: Any) -> Any:
        count, outputs = len(variables()), build()
        policy.get_session().run([variable.initializer for variable in variables()[count:]])
        return outputs

    with intercept(policy, "extra_action_out_fn", extra_outputs):
        wrapped(*args, **kwargs)


_SET_UP = "_initialize_loss_from_dummy_batch"

SHIM = Shim(
    name="late_layers",
    summary="Builds a TensorFlow model's layers with its policy, and names a line that makes one each call.",
    targets=(
        Target(
            "ray.rllib.policy.eager_tf_policy:_disallow_var_creation",
            _create_variable,
            ("next_creator",),
            needs="Keras 2",
        ),
        Target(f"ray.rllib.policy.policy:Policy.{_SET_UP}", _set_up, needs="Keras 2"),
        *(
            Target(f"ray.rllib.policy.{policy}.{_SET_UP}", _set_up_graph, needs="Keras 2")
            for policy in ("dynamic_tf_policy:DynamicTFPolicy", "dynamic_tf_policy_v2:DynamicTFPolicyV2")
        ),
    ),
)
