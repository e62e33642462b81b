"""Skips an old-stack torch update whose gradient is not finite, or whose square overflows.

Symptom: "Expected parameter loc ... to satisfy the constraint Real()", or NaN weights and no error.
Cause: `apply_gradients` steps the optimizers whatever the gradients hold, and `grad_clip` spreads a NaN.
Upstream: https://github.com/ray-project/ray/blob/master/rllib/policy/torch_policy_v2.py
"""

from typing import Any, Callable, List, Sequence, Tuple

from safe_rllib.core import releases
from safe_rllib.core.ledger import ledger_of, policy_id_of
from safe_rllib.core.patcher import Args, Kwargs, Original, Wrapper, first_argument
from safe_rllib.core.shim import Shim, Target
from safe_rllib.core.verdict import Fault
from safe_rllib.shims.updates import _torch
from safe_rllib.shims.updates._diagnosis import diagnose, is_sound


class PolicyUpdate(_torch.Update):
    """Measures each optimizer's gradients before they are clipped, and decides once, at the first step."""

    def __init__(self, policy: Any) -> None:
        super().__init__(policy)
        self.has_stepped = False
        self.bad: List[Tuple[Any, float]] = []  # Parameters and their squared gradient norms, if unsound.
        self._parameters: List[Any] = []
        self._measurements: List[Any] = []
        self._measured_optimizers: List[Any] = []

    def before_clipping(self, wrapped: Original, _: Any, args: Args, kwargs: Kwargs) -> Any:
        optimizer = first_argument(args, kwargs)
        self._measure([optimizer])
        # Other towers' gradients are mixed in later, and custom code may change ours.
        if len(self.owner.devices) == 1 and not _torch.is_custom(wrapped):
            self._measured_optimizers.append(optimizer)
        return wrapped(*args, **kwargs)

    def gate(self, optimizer: Any) -> Wrapper:
        def step(wrapped: Original, _: Any, args: Args, kwargs: Kwargs) -> Any:
            if not self.bad:
                self._decide(optimizer)
            return None if self.bad else wrapped(*args, **kwargs)

        return step

    def _measure(self, optimizers: Sequence[Any]) -> None:
        groups = (group for optimizer in optimizers for group in optimizer.param_groups)
        parameters = [p for group in groups for p in group["params"] if p.grad is not None]
        self._parameters += parameters
        self._measurements.append(_torch.measure([p.grad for p in parameters]))

    def _decide(self, optimizer: Any) -> None:
        self.has_stepped = True
        if optimizer not in self._measured_optimizers:
            # CQL steps each optimizer inside its loss, before the next one has its gradients.
            if self._measurements:
                self._measured_optimizers += self.owner._optimizers
            self._measure(self.owner._optimizers)
        squares = _torch.to_host(self._measurements)
        if is_sound(squares):
            self.raise_objection()
        else:
            self.bad = list(zip(self._parameters, squares))
        self._parameters, self._measurements = [], []

    def diagnose(self, batches: Sequence[Any]) -> Fault:
        weights = _torch.trainable_weights(self.owner.model)
        names = {weight: name for name, weight in weights.items()}
        squares = [(names.get(p, "outside the model"), square) for p, square in self.bad]
        return min((diagnose(squares, batch, weights) for batch in batches), key=lambda fault: fault.rank)


def _guard(batches_of: Callable[[Any, Args, Kwargs], Any]) -> Wrapper:
    """The wrapper for a method that updates. `batches_of` finds its data, one batch for each tower."""

    def guarded(wrapped: Original, policy: Any, args: Args, kwargs: Kwargs) -> Any:
        outer = _torch.current_update.get()
        if outer is not None and outer.owner is policy:
            return wrapped(*args, **kwargs)
        buffers = _torch.Buffers([policy.model, *releases.target_networks(policy)])
        with PolicyUpdate(policy) as update:
            # DDPPO's workers must agree, so they judge only the average, which they share after clipping.
            if not policy.distributed_world_size:
                update.intercept(policy, "extra_grad_process", update.before_clipping)
            for optimizer in policy._optimizers:
                update.intercept(optimizer, "step", update.gate(optimizer))
            result = wrapped(*args, **kwargs)

        if update.bad:
            buffers.restore()
            for parameter, _ in update.bad:
                parameter.grad = None
            batches = batches_of(policy, args, kwargs)
            ledger_of(policy).skipped(policy_id_of(policy), lambda: update.diagnose(batches))
        else:
            update.raise_objection()
            if update.has_stepped:
                ledger_of(policy).applied(policy_id_of(policy))
        return result

    return guarded


_METHODS: Sequence[Tuple[str, Tuple[str, ...], Callable[[Any, Args, Kwargs], Any]]] = (
    ("learn_on_batch", (), lambda _, args, kwargs: [first_argument(args, kwargs)]),
    (
        "learn_on_loaded_batch",
        ("buffer_index",),
        lambda p, _, kwargs: p._loaded_batches[kwargs["buffer_index"]],
    ),
    ("apply_gradients", (), lambda *_: [{}]),
)

SHIM = Shim(
    name="torch_policy_gradients",
    summary="Skips a torch policy's update if its gradient is not finite or its square overflows.",
    targets=tuple(
        Target(f"ray.rllib.policy.{policy}.{method}", _guard(batches_of), parameters, needs="torch")
        for policy in ("torch_policy:TorchPolicy", "torch_policy_v2:TorchPolicyV2")
        for method, parameters, batches_of in _METHODS
    ),
)
