"""Finds, in the first update, the parts of a custom torch model that would never be trained.

Symptom: none. The run goes on, and some layers keep their random weights.
Cause: RLlib optimizes what `parameters()` returned when the policy or Learner was built. That leaves out
layers in plain lists or objects, and those made in `forward`. A detached output reaches none.
Upstream: https://pytorch.org/docs/stable/generated/torch.nn.ModuleList.html
"""

from typing import Any

import tree

from safe_rllib.core import learners
from safe_rllib.core.ledger import policy_id_of
from safe_rllib.core.patcher import Args, Kwargs, Original, intercept
from safe_rllib.core.shim import Shim, Target
from safe_rllib.shims.models import _findings, _passes
from safe_rllib.shims.models._autograd import Watch, is_layer, made_in_passes

_CHECKED = "_safe_rllib_checked"


def _policy_gradients(wrapped: Original, policy: Any, args: Args, kwargs: Kwargs) -> Any:
    model, outputs = policy.model, []

    def forward(forward: Original, _: Any, args: Args, kwargs: Kwargs) -> Any:
        outputs.append(forward(*args, **kwargs))
        return outputs[-1]

    with Watch({policy_id_of(policy): model}) as watch:
        is_custom = watch.start()
        if is_custom:
            watch.enter_context(intercept(model, "forward", forward))
        result = wrapped(*args, **kwargs)
    if is_custom:
        logits = [output[0] for output in outputs if _findings.output_is_the_policy(model)]
        watch.report(policy, outputs, {policy_id_of(policy): logits}, _findings.other_models(policy))
    vars(policy)[_CHECKED] = True
    return result


def _update(wrapped: Original, learner: Any, args: Args, kwargs: Kwargs) -> Any:
    checked, module_ids = learner.__dict__.setdefault(_CHECKED, set()), learners.module_ids(kwargs["batch"])
    if checked.issuperset(module_ids) or learners.is_compiled(learner):
        return wrapped(*args, **kwargs)
    modules = {id_: module.unwrapped() for id_, module in learners.modules(learner).items()}
    with Watch({id_: module for id_, module in modules.items() if is_layer(module)}) as watch:
        is_custom = watch.start()
        result = wrapped(*args, **kwargs)
    if is_custom:
        outputs = learners.plain_dict(result[0])
        logits = {
            id_: tree.flatten(own.get("action_dist_inputs", ()))
            for id_, own in outputs.items()
            if isinstance(own, dict)
        }
        watch.report(learner, list(outputs.values()), logits, [learner.module])
    checked.update(module_ids)
    return result


def _make_parameter(wrapped: Original, _: None, args: Args, kwargs: Kwargs) -> Any:
    parameter, site = wrapped(*args, **kwargs), _passes.site_in_pass()
    if site is not None and site.file:
        made_in_passes[id(parameter), site] = parameter
    return parameter


SHIM = Shim(
    name="torch_untrained",
    summary="Names the parts of a custom torch model that would never be trained or saved.",
    targets=(
        *(
            Target(
                f"ray.rllib.policy.{policy}._multi_gpu_parallel_grad_calc",
                _policy_gradients,
                needs="torch",
                unless=f"{_CHECKED!r} in self.__dict__",
            )
            for policy in ("torch_policy:TorchPolicy", "torch_policy_v2:TorchPolicyV2")
        ),
        Target(
            "ray.rllib.core.learner.torch.torch_learner:TorchLearner._update",
            _update,
            ("batch",),
            since=(2, 6),
            needs="torch",
        ),
        Target("torch.nn.parameter:Parameter.__new__", _make_parameter, needs="torch"),
    ),
)
