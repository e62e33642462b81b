"""Skips a torch Learner's update of a module whose gradient is not finite, or whose square overflows.

Symptom: NaN weights and "Expected parameter loc", or weights that silently never move again.
Cause: early Learners step whatever the gradients hold. Later ones turn an infinity into the largest
float, whose square ruins Adam's moments, and with `torch_skip_nan_gradients=True` check nothing.
Upstream: https://github.com/ray-project/ray/blob/master/rllib/core/learner/torch/torch_learner.py

This check stands in for RLlib's two scans of every gradient, which makes training faster than stock.
"""

import functools
import math
from typing import Any, Dict, List, Optional, Sequence, Set

from safe_rllib.core import learners
from safe_rllib.core.ledger import ledger_of
from safe_rllib.core.patcher import Args, Kwargs, Original, View, first_argument
from safe_rllib.core.shim import Shim, Target
from safe_rllib.core.verdict import Fault
from safe_rllib.shims.updates import _torch
from safe_rllib.shims.updates._diagnosis import diagnose, is_sound, module_batch

Gradients = Dict[Any, Any]  # By parameter.


class LearnerUpdate(_torch.Update):
    """Finds the sick modules before gradients are clipped, and keeps them out of the rest of the update."""

    def __init__(self, learner: Any) -> None:
        super().__init__(learner)
        self._parameters = learners.module_parameters(learner)
        self._buffers = {id_: _torch.Buffers([network]) for id_, network in _networks(learner).items()}
        self._trained: Set[str] = set()
        self._sick: Dict[str, List[float]] = {}  # The squared norms of each sick module's gradients.
        self._needs_check = True

    def postprocess(self, wrapped: Original, _: Any, args: Args, kwargs: Kwargs) -> Any:
        gradients = self._healthy(first_argument(args, kwargs))
        by_module = learners.module_postprocessing(self.owner)
        # A user's `apply_gradients` may change gradients too, or step the optimizers by itself.
        self._needs_check = _torch.is_custom(wrapped, self.owner.apply_gradients, *by_module.values())
        if not self._sick:
            return wrapped(gradients)
        for name in by_module:  # RLlib's clipping fails on a module that has no gradients.
            self.intercept(self.owner, name, self._unless_sick)
        return wrapped(gradients) if gradients else {}

    def apply(self, original: Original, gradients: Gradients) -> None:
        """Call RLlib's own `apply_gradients`, unbound, with its scans off and the sick modules hidden."""
        learner = self.owner
        if self._needs_check:
            gradients = self._healthy(gradients)
        replaced: Dict[str, Any] = {
            "config": View(vars(learner).get("config"), torch_skip_nan_gradients=True)
        }
        if self._sick:
            optimizers = vars(learner).get("_module_optimizers", {})
            replaced["_module_optimizers"] = {k: v for k, v in optimizers.items() if k not in self._sick}
        original(View(learner, **replaced), gradients)

    def record(self, batch: Any) -> None:
        ledger, buffers = ledger_of(self.owner), self._buffers
        for module_id in self._trained.difference(self._sick):
            ledger.applied(module_id)
        if not self._sick:
            return
        for module_id in buffers:
            if module_id in self._sick or not set(self._sick) <= set(buffers):  # One optimizer for all.
                buffers[module_id].restore()
        for module_id in self._sick:
            if not self._was_routine_overflow(module_id):
                ledger.skipped(module_id, functools.partial(self._diagnose, module_id, batch))

    def _healthy(self, gradients: Gradients) -> Gradients:
        """Stop the modules that have a bad gradient, and return the gradients of the others."""
        found = [gradients.get(p) for parameters in self._parameters.values() for p in parameters]
        squares, start = _squared_norms(found, self.owner), 0
        for module_id, parameters in self._parameters.items():
            own = slice(start, start + len(parameters))
            start = own.stop
            if not is_sound(squares[own]):
                self._stop(module_id, squares[own])
            elif any(gradient is not None for gradient in found[own]):
                self._trained.add(module_id)
        if not self._sick:
            self.raise_objection()
            return gradients
        stopped = {p for module_id in self._sick for p in self._parameters[module_id]}
        return {p: gradient for p, gradient in gradients.items() if p not in stopped}

    def _stop(self, module_id: str, squares: List[float]) -> None:
        self._sick[module_id] = squares
        for optimizer in learners.module_optimizers(self.owner)[module_id]:
            optimizer.zero_grad(set_to_none=True)
            self.intercept(optimizer, "step", _torch.do_nothing)

    def _unless_sick(self, wrapped: Original, _: Any, args: Args, kwargs: Kwargs) -> Any:
        return {} if kwargs["module_id"] in self._sick else wrapped(*args, **kwargs)

    def _was_routine_overflow(self, module_id: str) -> bool:
        """Tell a mixed-precision scaler of the overflow. It is no fault while the scale can still fall."""
        scalers = vars(self.owner).get("_grad_scalers")
        scale = 1.0 if scalers is None else scalers[module_id].get_scale()
        if scalers is None or scale <= 1:
            return False
        optimizer = learners.module_optimizers(self.owner)[module_id][0]
        parameter = optimizer.param_groups[0]["params"][0]
        parameter.grad = parameter.new_full(parameter.shape, math.inf)
        scalers[module_id].step(optimizer)
        scalers[module_id].update()
        parameter.grad = None
        return bool(scalers[module_id].get_scale() < scale)

    def _diagnose(self, module_id: str, batch: Any) -> Fault:
        networks = _networks(self.owner)
        weights = _torch.trainable_weights(networks[module_id]) if module_id in networks else {}
        names = {p: name for network in networks.values() for name, p in network.named_parameters()}
        named = [names.get(p, "outside the module") for p in self._parameters[module_id]]
        return diagnose(list(zip(named, self._sick[module_id])), module_batch(batch, module_id), weights)


def _squared_norms(gradients: Sequence[Optional[Any]], learner: Any) -> List[float]:
    """One number for each parameter. Distributed Learners share theirs, so that all decide alike."""
    import torch

    if any(gradient is None for gradient in gradients):
        nothing = torch.zeros(1, device=learner._device)
        gradients = [nothing if gradient is None else gradient for gradient in gradients]
    squares = _torch.measure(gradients)
    if learner.distributed:
        squares = torch.as_tensor(squares, device=learner._device)
        torch.distributed.all_reduce(squares)
    return _torch.to_host([squares])


def _networks(learner: Any) -> Dict[str, Any]:
    """The Learner's torch modules. A heuristic one is no network."""
    modules = learners.modules(learner)
    return {module_id: module for module_id, module in modules.items() if hasattr(module, "named_parameters")}


def _update(wrapped: Original, learner: Any, args: Args, kwargs: Kwargs) -> Any:
    with LearnerUpdate(learner) as update:
        update.intercept(learner, "postprocess_gradients", update.postprocess)
        result = wrapped(*args, **kwargs)
        update.record(kwargs["batch"])
    return result


def _apply_gradients(wrapped: Any, learner: Any, args: Args, kwargs: Kwargs) -> None:
    update, gradients = _torch.current_update.get(), first_argument(args, kwargs)
    if isinstance(update, LearnerUpdate):
        update.apply(wrapped.__func__, gradients)
        return
    with LearnerUpdate(learner) as update:  # A user's own loop.
        update.apply(wrapped.__func__, gradients)
        update.record({})


_TORCH_LEARNER = "ray.rllib.core.learner.torch.torch_learner:TorchLearner"

SHIM = Shim(
    name="torch_learner_gradients",
    summary="Skips a torch Learner's update of a module if its gradient is not finite or overflows.",
    targets=(
        Target(
            "ray.rllib.core.learner.learner:Learner._update", _update, ("batch",), (2, 4), (2, 6), "torch"
        ),
        Target(f"{_TORCH_LEARNER}._update", _update, ("batch",), since=(2, 6), needs="torch"),
        Target(f"{_TORCH_LEARNER}.apply_gradients", _apply_gradients, since=(2, 4), needs="torch"),
    ),
)
