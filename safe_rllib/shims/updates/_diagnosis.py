"""Works out why a gradient went bad. Only `is_sound` runs in a healthy update."""

import math
from typing import Any, Dict, Iterator, Mapping, Optional, Sequence, Tuple

import numpy as np

from safe_rllib.core.verdict import Fault

Arrays = Dict[str, Any]

# Optimizers keep squared gradients in float32. Once one is infinite, its weight never moves again.
FLOAT32_MAX = float(np.finfo(np.float32).max)
LARGEST_SQUARABLE = math.sqrt(FLOAT32_MAX)

_HUGE_OBSERVATION = 1e3
_HUGE_WEIGHT = 1e3
_EXTREME_LOG_STD = 10.0
_OBSERVATIONS = ("obs", "new_obs")


def is_sound(squared_norms: Sequence[float]) -> bool:
    """Whether the gradients with these squared norms may be applied. NaN fails the comparison."""
    return sum(squared_norms) <= FLOAT32_MAX


def diagnose(squared_norms: Sequence[Tuple[str, float]], batch: Any, weights: Arrays) -> Fault:
    """Name the parameter whose gradient is bad, and the cause."""
    cause = find_cause(batch, weights)
    return cause._replace(description=f"{_symptom(squared_norms)}\n{cause.description}")


def find_cause(batch: Any, weights: Arrays) -> Fault:
    """The earliest cause that shows in `batch` or `weights`, with its next step."""
    fields = dict(_fields(batch, ""))
    weights = {name: _as_array(weight) for name, weight in weights.items()}
    # Each of these can bring about those after it. The last two say nothing of the root.
    causes = (_bad_input, _huge_observations, _diverged_network, _extreme_log_std, _bad_derived_field, _loss)
    found = ((find, find(fields, weights)) for find in causes)
    find, text = next((find, text) for find, text in found if text)
    rank = causes.index(find)
    return Fault(
        text, rank, rank < len(causes) - 2, is_in_weights=find in (_diverged_network, _extreme_log_std)
    )


def _symptom(squared_norms: Sequence[Tuple[str, float]]) -> str:
    bad = [(name, square) for name, square in squared_norms if not is_sound([square])]
    name, square = bad[0] if bad else max(squared_norms, key=lambda pair: pair[1])
    more = len(dict(bad)) - 1
    others = f" (and of {more} more)" if more > 0 else ""
    state = "is NaN" if math.isnan(square) else "is infinite, or so large that its square overflows"
    return f"the gradient of parameter {name!r}{others} {state}."


def _advice(cause: str, next_step: str) -> str:
    return f"Likely cause: {cause}.\nNext step: {next_step}."


def _bad_input(fields: Arrays, weights: Arrays) -> Optional[str]:
    # An env answers a bad action with bad values, but `obs` is what the action was computed from.
    acted_well = not _first_bad(_under(fields, "actions"))
    bad = _first_bad(_under(fields, "obs"), may_mask=True)
    if acted_well:
        bad = bad or _first_bad(_under(fields, "rewards")) or _first_bad(_under(fields, "new_obs"), True)
    if not bad or _first_bad(weights):
        return None
    return _advice(
        f"the batch field {bad}",
        "find where the env, a connector or the offline data produces that value, and mend it there",
    )


def _huge_observations(fields: Arrays, weights: Arrays) -> Optional[str]:
    for name, array in _under(fields, *_OBSERVATIONS).items():
        size = np.abs(array[np.abs(array) < LARGEST_SQUARABLE]).max(initial=0)
        if size > _HUGE_OBSERVATION and "mask" not in name:
            return _advice(
                f"observations of huge scale: {name!r} reaches {size:.3g}",
                "rescale them in the env, or add an observation filter: "
                "observation_filter='MeanStdFilter', or on the new API stack the MeanStdFilter connector",
            )
    return None


def _diverged_network(fields: Arrays, weights: Arrays) -> Optional[str]:
    for name, array in weights.items():
        size = np.abs(array).max(initial=0)
        if not size <= _HUGE_WEIGHT:
            return _advice(
                f"the network has diverged: the weights of {name!r} reach {size:.3g}",
                "restore an earlier checkpoint, lower the learning rate (lr) and set grad_clip",
            )
    return None


def _extreme_log_std(fields: Arrays, weights: Arrays) -> Optional[str]:
    inputs, actions = fields.get("action_dist_inputs"), fields.get("actions")
    if inputs is None or actions is None or not actions.size or inputs.size != 2 * actions.size:
        return None  # Not a diagonal Gaussian.
    log_std = np.split(inputs, 2, axis=-1)[1]
    if log_std.min() < -_EXTREME_LOG_STD:
        return _advice(
            f"the policy's log_std has collapsed to {log_std.min():.3g}",
            "restore an earlier checkpoint, and lower the learning rate (lr), raise entropy_coeff "
            "or set free_log_std in the model config",
        )
    if log_std.max() > _EXTREME_LOG_STD:
        return _advice(
            f"the network has diverged: the policy's log_std has grown to {log_std.max():.3g}",
            "restore an earlier checkpoint, and lower the learning rate (lr) or entropy_coeff",
        )
    return None


def _bad_derived_field(fields: Arrays, weights: Arrays) -> Optional[str]:
    logits = _under(fields, "action_dist_inputs")
    others = {name: array for name, array in fields.items() if name not in logits and "mask" not in name}
    bad = _first_bad(others) or _first_bad(logits, may_mask=True)
    if not bad:
        return None
    return _advice(
        f"the batch field {bad}",
        "check what it is computed from; one bad value among the rewards spoils a whole batch's advantages",
    )


def _loss(fields: Arrays, weights: Arrays) -> str:
    return _advice(
        "the loss or the model itself, since the batch and the weights look sound",
        "look in custom code for a log, square root or division at zero; if there is none, "
        "lower the learning rate (lr)",
    )


def _first_bad(arrays: Arrays, may_mask: bool = False) -> Optional[str]:
    """Describe the first value that no update survives. With `may_mask`, hugely negative ones are meant."""
    for name, array in arrays.items():
        bad = ~((array if may_mask else np.abs(array)) < LARGEST_SQUARABLE)
        if bad.any():
            index = tuple(int(i) for i in np.argwhere(bad)[0])
            return f"{name!r} holds {array[index]:.3g} at index {list(index)}"
    return None


def _under(fields: Arrays, *columns: str) -> Arrays:
    return {name: array for name, array in fields.items() if name.partition("/")[0] in columns}


def _fields(part: Any, name: str) -> Iterator[Tuple[str, Any]]:
    """The floating-point arrays of a batch, by path. Infos are the user's own, and are not trained on."""
    if isinstance(part, tuple):
        part = dict(enumerate(part))
    if isinstance(part, Mapping):
        # `dict.items` reads a SampleBatch without converting its columns to tensors.
        for key, child in dict.items(part) if isinstance(part, dict) else part.items():
            path = "/".join(map(str, key)) if isinstance(key, tuple) else str(key)
            if key != "infos":
                yield from _fields(child, f"{name}/{path}" if name else path)
    elif hasattr(part, "dtype"):
        array = _as_array(part)
        if array.dtype.kind == "f":
            yield name, array


def _as_array(tensor: Any) -> Any:
    """Any framework's tensor in numpy. Half precision is widened, to compare with our limits."""
    if hasattr(tensor, "detach"):
        tensor = tensor.detach().cpu()
        tensor = tensor.float() if "float16" in str(tensor.dtype) else tensor
    array = np.asarray(tensor.numpy() if hasattr(tensor, "numpy") else tensor)
    return array.astype(np.float32) if "float16" in str(array.dtype) else array


def module_batch(batch: Any, module_id: str) -> Any:
    """One module's part of a Learner's batch. An optimizer that serves all modules has none."""
    batches = getattr(batch, "policy_batches", batch)
    return batches.get(module_id, {})
