"""What the torch gradient guards share: measuring gradients, and undoing a bad forward pass."""

import contextvars
import weakref
from typing import Any, Callable, Dict, Iterable, List, Optional, Sequence, Tuple, TypeVar

import numpy as np

from safe_rllib.core.patcher import Undo, Wrapper, attach

Self = TypeVar("Self", bound="Update")


class Update:
    """One update in progress. As a context manager, it is `current_update` and owns its interceptions."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        # What torch raised about a distribution's arguments, held back until the gradients are known.
        self.objection: Optional[ValueError] = None
        self._undo: List[Undo] = []

    def __enter__(self: Self) -> Self:
        self._token = current_update.set(self)
        return self

    def __exit__(self, *_: Any) -> None:
        current_update.reset(self._token)
        while self._undo:
            self._undo.pop()()

    def intercept(self, owner: Any, name: str, wrapper: Wrapper) -> None:
        self._undo.append(attach(owner, name, wrapper))

    def raise_objection(self) -> None:
        """For an update whose gradients are sound: whatever torch objected to, it is not ours to contain."""
        if self.objection is not None:
            raise self.objection


current_update: "contextvars.ContextVar[Optional[Update]]" = contextvars.ContextVar("update", default=None)


def measure(gradients: Sequence[Any]) -> Any:
    """The squared norm of each gradient: a list on the CPU, or else a tensor, which costs no host sync."""
    import torch

    float32, strided = torch.float32, torch.strided
    gradients = [
        g if g.dtype is float32 and g.layout is strided and not g.requires_grad else _plain(g)
        for g in gradients
    ]
    devices = [g.device for g in gradients if g.get_device() >= 0]
    if not devices:
        return [float(np.vdot(array, array)) for array in [g.numpy() for g in gradients]]
    # One fused kernel, from torch 1.11.
    norms = getattr(torch, "_foreach_norm", lambda tensors: [tensor.norm() for tensor in tensors])(gradients)
    return torch.stack([norm.to(devices[0]) for norm in norms]).square()


def to_host(measurements: Sequence[Any]) -> List[float]:
    """Join the results of `measure`, with at most one host sync."""
    tensors = [part for part in measurements if not isinstance(part, list)]
    if not tensors:
        return [square for part in measurements for square in part]
    import torch

    return list(
        torch.cat([torch.as_tensor(part, device=tensors[0].device) for part in measurements]).tolist()
    )


def _plain(gradient: Any) -> Any:
    gradient = gradient.detach()
    gradient = gradient.coalesce().values() if gradient.is_sparse else gradient
    return (gradient.abs() if gradient.is_complex() else gradient).float()


def is_custom(*methods: Callable[..., Any]) -> bool:
    """Whether any of these may run a user's code, which could spoil gradients that were sound."""
    return not all(
        getattr(method, "__module__", "").startswith("ray.rllib.") and "<locals>" not in method.__qualname__
        for method in methods
    )


def do_nothing(*_: Any) -> None:
    """A wrapper that drops the call."""


def trainable_weights(network: Any) -> Dict[str, Any]:
    return {name: weight for name, weight in network.named_parameters() if weight.requires_grad}


_buffer_dicts: "weakref.WeakKeyDictionary[Any, List[Dict[str, Any]]]" = weakref.WeakKeyDictionary()


class Buffers:
    """A copy of networks' buffers. One NaN row in a forward pass ruins batch norm's running statistics."""

    def __init__(self, networks: Iterable[Any]) -> None:
        self._saved: List[Tuple[Dict[str, Any], str, Any]] = []
        for network in networks:
            dicts = _buffer_dicts.get(network)
            if dicts is None:  # Walking the modules costs more than the gradient check.
                dicts = _buffer_dicts[network] = [
                    part._buffers for part in network.modules() if part._buffers
                ]
            for buffers in dicts:
                self._saved += [(buffers, name, b.clone()) for name, b in buffers.items() if b is not None]

    def restore(self) -> None:
        for buffers, name, saved in self._saved:
            if buffers[name].shape == saved.shape:
                buffers[name].data.copy_(saved)
            else:
                buffers[name] = saved
