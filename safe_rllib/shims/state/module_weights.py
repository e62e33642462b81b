"""Lets torch 2.6 and later read the weights that an RLModule has saved.

Symptom: "Weights only load failed" when a checkpoint with a Learner is restored.
Cause: RLlib saves the weights as numpy arrays, which `torch.load` has come to refuse unless it is asked to
unpickle. The rest of a checkpoint is unpickled anyway.
Upstream: https://github.com/ray-project/ray/blob/ray-2.32.0/rllib/core/rl_module/torch/torch_rl_module.py
"""

import pickle
from typing import Any

from safe_rllib.core.patcher import Args, Kwargs, Original, intercept_shared
from safe_rllib.core.shim import Shim, Target


def _unpickle(load: Original, _: None, args: Args, kwargs: Kwargs) -> Any:
    return load(*args, pickle_module=pickle, **kwargs)


def _load_state(wrapped: Original, module: Any, args: Args, kwargs: Kwargs) -> Any:
    import torch

    with intercept_shared(torch, "load", _unpickle):
        return wrapped(*args, **kwargs)


_MODULE = "ray.rllib.core.rl_module.torch.torch_rl_module:TorchRLModule"

SHIM = Shim(
    name="module_weights",
    summary="Lets torch 2.6 and later read the weights that an RLModule has saved.",
    targets=(Target(f"{_MODULE}.load_state", _load_state, since=(2, 11), before=(2, 33), needs="torch"),),
)
