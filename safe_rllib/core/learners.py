"""Where each release keeps the parts of a Learner: its modules, optimizers and parameters."""

from typing import Any, Dict, List

from safe_rllib.core.patcher import View
from safe_rllib.core.releases import current

_PARAMETER_REFS = {(2, 4): "_optim_to_param", (2, 5): "_optimizer_parameters"}
_MODULE_POSTPROCESSING = {(2, 4): (), (2, 6): ("postprocess_gradients_for_module",)}
_MODULE_OPTIMIZERS = {
    (2, 4): lambda learner: {
        module_id: [optimizer] for module_id, optimizer in zip(learner.module.keys(), learner._optim_to_param)
    },
    (2, 5): lambda learner: {
        module_id: [learner._named_optimizers[name] for name in names]
        for module_id, names in learner._module_optimizers.items()
    },
}


def modules(learner: Any) -> Dict[str, Any]:
    return {module_id: learner.module[module_id] for module_id in learner.module.keys()}  # noqa: SIM118


def module_ids(batch: Any) -> Any:
    """Those in a Learner's batch. Early releases hold it in a `NestedDict`, whose `keys` are whole paths."""
    batch = getattr(batch, "policy_batches", batch)
    return batch.keys() if isinstance(batch, dict) else batch.shallow_keys()


def plain_dict(by_module: Any) -> Dict[Any, Any]:
    """A Learner's outputs by module, which may be a `NestedDict` too."""
    return by_module if isinstance(by_module, dict) else dict(by_module.asdict())


def is_compiled(learner: Any) -> bool:
    return any(vars(learner).get(f"_torch_compile_{what}") for what in ("complete_update", "forward_train"))


def module_optimizers(learner: Any) -> Dict[str, List[Any]]:
    return dict(current(_MODULE_OPTIMIZERS)(learner))


def module_parameters(learner: Any) -> Dict[str, List[Any]]:
    """For each module, the keys that its optimizers' parameters have in the Learner's gradient dicts."""
    refs = getattr(learner, current(_PARAMETER_REFS))
    return {
        module_id: [ref for optimizer in optimizers for ref in refs[optimizer]]
        for module_id, optimizers in module_optimizers(learner).items()
    }


def module_postprocessing(learner: Any) -> Dict[str, Any]:
    """The Learner's methods, by name, that post-process the gradients of one module."""
    return {name: getattr(learner, name) for name in current(_MODULE_POSTPROCESSING)}


def with_optimizers(learner: Any, optimizers: List[Any]) -> View:
    """A stand-in for the Learner that has only these optimizers."""
    name = current(_PARAMETER_REFS)
    refs = getattr(learner, name)
    return View(learner, **{name: {optimizer: refs[optimizer] for optimizer in optimizers}})
