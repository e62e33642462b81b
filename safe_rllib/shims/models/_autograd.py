"""Gathers the evidence of which weights one torch update uses and trains."""

import contextlib
import threading
import weakref
from typing import Any, Callable, Dict, Iterable, List, Mapping, Set, Tuple

import tree

from safe_rllib.core import learners
from safe_rllib.core.patcher import Args, Kwargs, Original, intercept_shared
from safe_rllib.shims.models import _findings, _parts, _passes
from safe_rllib.shims.models._findings import Evidence, ids
from safe_rllib.shims.models._passes import Site

made_in_passes: "weakref.WeakValueDictionary[Tuple[int, Site], Any]" = weakref.WeakValueDictionary()


def sources(tensors: Iterable[Any]) -> Set[int]:
    """The weights that these tensors have a gradient for."""
    tensors = [tensor for tensor in tensors if getattr(tensor, "requires_grad", False)]
    found = ids(tensors)
    pending = [tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None]
    seen = set(pending)
    while pending:
        node = pending.pop()
        found |= ids([node.variable] if hasattr(node, "variable") else [])
        unseen = {before for before, _ in node.next_functions if before is not None} - seen
        seen |= unseen
        pending += unseen
    return found


class Watch(contextlib.ExitStack):
    """Sees which layers run in this thread, what is detached, and where gradients arrive."""

    def __init__(self, models: Mapping[str, Any]) -> None:
        super().__init__()
        self._models, self._thread = models, threading.get_ident()
        self._hooked: Dict[int, Any] = {}  # It keeps the weights alive, so that their ids stay theirs.
        self._reached: Set[int] = set()
        self._ran: Dict[bool, Set[int]] = {True: set(), False: set()}  # By whether gradients were on.
        self._detached: Dict[Site, Any] = {}
        self._frozen: Set[int] = set()  # Of the layers that ran.

    def start(self) -> bool:
        """Does nothing if the models are RLlib's own, or hold compiled layers, which hooks would disturb."""
        import torch

        parts = _parts.walk(self._models, is_layer)
        attributes = [vars(part.value) for part in parts if is_layer(part.value)]
        is_compiled = any("dynamo_ctx" in own or own.get("_compiled_call_impl") for own in attributes)
        if is_compiled or not _parts.has_users_layer(parts, is_layer):
            return False
        self._hook(part.value for part in parts if isinstance(part.value, torch.Tensor))
        self.callback(torch.nn.modules.module.register_module_forward_hook(self._after_forward).remove)
        self.enter_context(intercept_shared(torch.Tensor, "detach", self._detach))
        self.enter_context(intercept_shared(torch.Tensor, "backward", self._backward))
        return True

    def report(
        self, trainer: Any, outputs: Any, logits: Mapping[str, List[Any]], others: Iterable[Any]
    ) -> None:
        """`logits` are by policy. `others` are the models that something else trains and saves."""
        import torch

        parts = _parts.walk(self._models, is_layer)
        values = [part.value for part in parts]
        elsewhere = ids(weight for model in others if is_layer(model) for weight in model.parameters())
        optimizers = [*_optimizers(trainer), *(v for v in values if isinstance(v, torch.optim.Optimizer))]
        optimized = ids(
            p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]
        )
        cuts = dict.fromkeys(
            self._ran[False] - self._ran[True], _findings.cut("it runs under torch.no_grad()")
        )
        for site, tensor in self._detached.items():
            cuts.update(dict.fromkeys(sources([tensor]), _findings.cut(f"its output is detached at {site}")))
        tensors = [value for value in (*values, *tree.flatten(outputs)) if isinstance(value, torch.Tensor)]
        fixed = {part.owner for part in parts if id(part.value) in self._frozen}
        evidence = Evidence(
            framework="torch",
            saved=ids(weight for model in self._models.values() for weight in model.parameters()) | elsewhere,
            optimized=optimized | elsewhere,
            reached=self._reached,
            ran=self._ran[True] | self._ran[False],
            made_at=dict(list(made_in_passes)),
            cuts=cuts,
            kept=sources(tensor for tensor in tensors if not tensor.is_leaf),
            detached_policies=[
                id_ for id_, own in logits.items() if own and not sources(own) and id_ not in fixed
            ],
        )
        _findings.report(trainer, next(iter(self._models)), parts, evidence)

    def _hook(self, weights: Iterable[Any]) -> None:
        import torch

        for weight in weights:
            if id(weight) in self._hooked or torch.nn.parameter.is_lazy(weight):
                continue
            if weight.requires_grad and weight.is_leaf:
                self._hooked[id(weight)] = weight
                self.callback(weight.register_hook(self._on_gradient(id(weight))).remove)

    def _on_gradient(self, weight: int) -> Callable[[Any], None]:
        return lambda _: self._reached.add(weight)

    def _after_forward(self, module: Any, *_: Any) -> None:
        import torch

        # A user's own module need not use each of its parameters in each pass.
        if threading.get_ident() == self._thread and not _passes.is_users(type(module)):
            weights = list(module.parameters(recurse=False))
            self._ran[torch.is_grad_enabled()] |= ids(weight for weight in weights if weight.requires_grad)
            self._frozen |= ids(weight for weight in weights if not weight.requires_grad)
            self._hook(weights)

    def _detach(self, wrapped: Original, _: None, args: Args, kwargs: Kwargs) -> Any:
        site = _passes.direct_caller()
        if site is not None and args[0].requires_grad:
            self._detached[site] = args[0]
        return wrapped(*args, **kwargs)

    def _backward(self, wrapped: Original, _: None, args: Args, kwargs: Kwargs) -> Any:
        self._hook(list(made_in_passes.values()))
        return wrapped(*args, **kwargs)


def is_layer(value: Any) -> bool:
    import torch

    return isinstance(value, torch.nn.Module)


def _optimizers(trainer: Any) -> List[Any]:
    return list(vars(trainer).get("_optimizers") or tree.flatten(learners.module_optimizers(trainer)))
