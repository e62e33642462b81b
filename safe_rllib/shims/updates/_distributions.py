"""Quick proofs that torch's checks on common distributions would pass. `False` means only "not proved"."""

import contextlib
import math
from typing import Any


def has_valid_parameters(distribution: Any) -> bool:
    from torch.distributions import Categorical, Normal, OneHotCategorical

    kind, given = type(distribution), vars(distribution)
    with contextlib.suppress(RuntimeError):  # An empty, meta or vmapped tensor has no number to give.
        if kind is Normal:
            return _has_no_nan(given["loc"]) and _least(given["scale"]) > 0
        if kind is Categorical:  # Its constructor has normalised them.
            return _has_no_nan(given["logits"]) if "logits" in given else _least(given["probs"]) >= 0
        if kind is OneHotCategorical and "logits" in vars(given["_categorical"]):
            return _least(distribution.probs) >= 0
    return False


def is_valid_sample(sample: Any, distribution: Any) -> bool:
    import torch

    if not torch.is_tensor(sample) or sample.shape != distribution.batch_shape:
        return False
    with contextlib.suppress(RuntimeError):
        if type(distribution) is torch.distributions.Normal:
            return _has_no_nan(sample)
        is_index = sample.dtype in (torch.int32, torch.int64) and sample.get_device() < 0
        if type(distribution) is torch.distributions.Categorical and is_index:
            indices = sample.numpy()
            unsigned = indices.view(f"u{indices.itemsize}")  # A negative index becomes a huge one.
            return bool(unsigned.max(initial=0) < distribution._num_events)
    return False


def _least(tensor: Any) -> float:
    return float(tensor.detach().min())


def _has_no_nan(tensor: Any) -> bool:
    return not math.isnan(_least(tensor))
