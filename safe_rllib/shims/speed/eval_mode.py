"""Switches a plain torch model between training and evaluation by the short way, which pays for env checks.

Symptom: none. Every layer ends in the same mode.
Cause: RLlib switches at every env step, and for each layer's flag torch asks whether it is a parameter,
a layer or a buffer.
Upstream: https://github.com/pytorch/pytorch/blob/main/torch/nn/modules/module.py
"""

import functools
from typing import Any

from safe_rllib.core.patcher import Args, Kwargs, Original
from safe_rllib.core.shim import Shim, Target


@functools.lru_cache(maxsize=256)
def _is_plain(kind: Any) -> bool:
    """Whether a switch does no more to a layer of this class than to set its flag."""
    from torch.nn import Module

    is_inherited = all(getattr(kind, name) is getattr(Module, name) for name in ("train", "children"))
    return is_inherited and kind.__setattr__ is Module.__setattr__ and not hasattr(kind, "training")


def _train(wrapped: Original, model: Any, args: Args, kwargs: Kwargs) -> Any:
    layers = [model]
    for layer in layers:
        if layer is None or not _is_plain(layer.__class__) or "train" in layer.__dict__:
            return wrapped(**kwargs)
        layers += layer._modules.values()
    for layer in layers:
        layer.__dict__["training"] = kwargs["mode"]
    return model


SHIM = Shim(
    name="eval_mode",
    summary="Switches a plain torch model's mode by the short way, which pays for the env checks.",
    targets=(
        Target(
            "torch.nn.modules.module:Module.train",
            _train,
            ("mode",),
            needs="torch",
            unless="type(mode) is not bool",
        ),
    ),
)
