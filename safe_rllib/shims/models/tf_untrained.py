"""Finds, in the first update, the parts of a custom TensorFlow model that would never be trained.

Symptom: none. The run goes on, and some layers keep their random weights or are missing from checkpoints.
Cause: RLlib finds a model's variables only in its attributes, lists and dicts, and passes over those that
get no gradient, as when an output goes through numpy.
Upstream: https://github.com/ray-project/ray/blob/master/rllib/models/tf/tf_modelv2.py
"""

from typing import Any, List, Mapping, Optional, Set

from safe_rllib.core import frameworks, learners
from safe_rllib.core.ledger import ledger_of, policy_id_of
from safe_rllib.core.patcher import Args, Kwargs, Original, attach, first_argument, intercept
from safe_rllib.core.shim import Shim, Target
from safe_rllib.shims.models import _findings, _graph, _parts, _passes, _tape

_CHECKED = "_safe_rllib_checked"


def _users_parts(models: Mapping[str, Any]) -> Optional[List[_parts.Part]]:
    """`None` if the models are RLlib's own."""
    parts = _parts.walk(models, _tape.is_layer)
    return parts if _parts.has_users_layer(parts, _tape.is_layer) else None


def _saved(*models: Any) -> Set[int]:
    return _findings.ids(v for model in models for v in frameworks.listed(getattr(model, "variables", ())))


def _learn_in_graph(wrapped: Original, policy: Any, args: Args, kwargs: Kwargs) -> Any:
    model, policy_id = policy.model, policy_id_of(policy)
    parts = _users_parts({policy_id: model})
    if parts is not None:
        evidence = _graph.evidence(policy, parts, _saved(model), _findings.output_is_the_policy(model))
        _findings.report(policy, policy_id, parts, evidence)
    vars(policy)[_CHECKED] = True
    return wrapped(*args, **kwargs)


def _await_first_update(wrapped: Original, policy: Any, args: Args, kwargs: Kwargs) -> None:
    """Many eager policy classes are made at run time, so the check is attached to each policy."""

    def compute_gradients(compute: Original, _: Any, args: Args, kwargs: Kwargs) -> Any:
        result = _check_eager_update(policy, lambda: compute(*args, **kwargs))
        detach()
        return result

    wrapped(*args, **kwargs)
    if hasattr(policy, "_compute_gradients_helper") and "_compute_gradients_helper" not in vars(policy):
        detach = attach(policy, "_compute_gradients_helper", compute_gradients)


def _check_eager_update(policy: Any, update: Any) -> Any:
    model, policy_id, custom_losses = policy.model, policy_id_of(policy), []
    if _users_parts({policy_id: model}) is None:
        return update()

    def custom_loss(loss: Original, _: Any, args: Args, kwargs: Kwargs) -> Any:
        custom_losses.append(loss(*args, **kwargs))
        return custom_losses[-1]

    has_custom_loss = any(
        _passes.is_users(kind) and "custom_loss" in vars(kind) for kind in type(model).__mro__
    )
    with _tape.Watch() as watch:
        watch.start()
        if hasattr(model, "value_function"):  # Early releases also take a bare Keras model.
            watch.follow(model)
            watch.enter_context(intercept(model, "custom_loss", custom_loss))
        result = update()
    if has_custom_loss and not custom_losses:
        ledger_of(policy).remark(
            "custom_loss",
            f"With framework='tf2', RLlib never calls custom_loss() of policy {policy_id!r}, so it "
            "trains nothing. Use framework='tf', or call it from the loss() of a custom policy.",
        )
    others = _saved(*_findings.other_models(policy))
    _report(watch, policy, {policy_id: model}, others, _findings.output_is_the_policy(model))
    return result


def _report(
    watch: _tape.Watch, trainer: Any, models: Mapping[str, Any], others: Set[int], is_policy: bool
) -> None:
    parts = _parts.walk(models, _tape.is_layer)
    try:
        evidence = watch.evidence(parts, _saved(*models.values()) | others, is_policy)
    except LookupError as error:
        if type(error) is not LookupError:
            raise
        return  # TensorFlow raises this very class for an operation with no gradient, which hides the rest.
    evidence.optimized |= others
    _findings.report(trainer, next(iter(models)), parts, evidence)


def _update(wrapped: Original, learner: Any, args: Args, kwargs: Kwargs) -> Any:
    checked = vars(learner).setdefault(_CHECKED, set())
    module_ids = learners.module_ids(first_argument(args, kwargs))
    if checked.issuperset(module_ids):
        return wrapped(*args, **kwargs)
    with _tape.Watch() as watch:
        if _users_parts(learners.modules(learner)) is not None:
            watch.start()
        result = wrapped(*args, **kwargs)
    checked.update(module_ids)
    return result


def _compute_gradients(wrapped: Original, learner: Any, args: Args, kwargs: Kwargs) -> Any:
    """The tape of a traced update can be read only from within it."""
    gradients, watch = wrapped(*args, **kwargs), _tape.current.get()
    if watch is not None and watch.tape is not None:
        _tape.current.set(None)
        _report(watch, learner, learners.modules(learner), set(), is_policy=False)
    return gradients


_LEARNER = "ray.rllib.core.learner.tf.tf_learner:TfLearner"

SHIM = Shim(
    name="tf_untrained",
    summary="Names the parts of a custom TensorFlow model that would never be trained or saved.",
    targets=(
        *(
            Target(
                f"ray.rllib.policy.{method}",
                _learn_in_graph,
                needs="Keras 2",
                unless=f"{_CHECKED!r} in self.__dict__",
            )
            for method in (
                "tf_policy:TFPolicy.learn_on_batch",
                "tf_policy:TFPolicy.compute_gradients",
                "dynamic_tf_policy:DynamicTFPolicy.load_batch_into_buffer",
                "dynamic_tf_policy_v2:DynamicTFPolicyV2.load_batch_into_buffer",
            )
        ),
        Target(
            "ray.rllib.policy.policy:Policy._initialize_loss_from_dummy_batch",
            _await_first_update,
            needs="Keras 2",
        ),
        Target(f"{_LEARNER}._update", _update, since=(2, 6), before=(2, 49), needs="Keras 2"),
        Target(
            f"{_LEARNER}.compute_gradients", _compute_gradients, since=(2, 6), before=(2, 49), needs="Keras 2"
        ),
    ),
)
