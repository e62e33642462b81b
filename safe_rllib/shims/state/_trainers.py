"""What training changes in a policy or Learner, and RLlib leaves out of its state.

No list of names is kept. Every number and tensor among the object's attributes is compared with its value
after the build, and those that differ are saved. So a setting that the config gives is not, and a resumed
run can change it.
"""

import copy
import functools
from numbers import Number
from typing import Any, Dict, Iterator, List, Tuple

import numpy as np
import tree

from safe_rllib.core import frameworks, releases
from safe_rllib.shims.state import _keras_moments

Path = Tuple[Any, ...]
State = Dict[str, Any]

_AS_BUILT = "_safe_rllib_as_built"
_NOT_STATE = (
    *("config", "target_entropy", "_weights_seq_no", "_re_trace_counter", "_safe_rllib"),
    *("_learner_state", "_submitted_updates"),  # These keep in step with a learner thread.
)
_HAVE_STATE_DICTS = ("_lr_schedulers", "_grad_scalers")
_PLAIN_DICTS = ("dict", "defaultdict", "LambdaDefaultDict")


def note_as_built(trainer: Any) -> None:
    vars(trainer)[_AS_BUILT] = _values(trainer)


def capture(trainer: Any) -> State:
    """The arrays of the target network may share their memory with it."""
    as_built = vars(trainer).get(_AS_BUILT, {})
    changed = {
        path: value
        for path, value in _values(trainer).items()
        if path not in as_built or (value is not as_built[path] and not np.array_equal(value, as_built[path]))
    }
    targets = _target_networks(trainer)[:1]
    return {
        "values": changed,
        "target": [_read(trainer, part) for parts in targets for part in parts],
        "moments": _keras_moments.capture(trainer),
    }


def apply(trainer: Any, state: State) -> None:
    wanted = {**vars(trainer).get(_AS_BUILT, {}), **state["values"]}
    for path, holder in list(_places(trainer)):
        if path not in wanted and hasattr(holder, "default_factory"):
            del holder[path[-1]]  # It comes back with its initial value.
    for path, value in wanted.items():
        _put(trainer, path, value)
    for parts in _target_networks(trainer):
        for part, value in zip(parts, state["target"]):
            _write(trainer, part, value)
    _keras_moments.apply(trainer, state.get("moments", {}))


def _values(trainer: Any) -> Dict[Path, Any]:
    values = {path: _read(trainer, holder[path[-1]]) for path, holder in _places(trainer)}
    return {
        path: value if isinstance(value, Number) else copy.deepcopy(value) for path, value in values.items()
    }


def _places(trainer: Any) -> Iterator[Tuple[Path, Any]]:
    """The path of each value, and the dict that holds it."""
    names = [
        name
        for name, value in vars(trainer).items()
        if name in _HAVE_STATE_DICTS or _may_vary(value.__class__)
    ]
    for name in [name for name in names if not name.startswith(_NOT_STATE)]:
        value = _attribute(trainer, name)
        if name in _HAVE_STATE_DICTS:
            yield from (((name, key), value) for key in value or ())
        elif type(value).__name__ in _PLAIN_DICTS:
            yield from (
                ((name, key), value) for key in list(value) if isinstance(key, str) and _varies(value[key])
            )
        elif _varies(value):
            yield (name,), vars(trainer)


def _attribute(trainer: Any, name: str) -> Any:
    value = vars(trainer).get(name)
    if name == "_optimizer_lr_schedules" and value:  # Its keys are the optimizers themselves.
        return {key: value[own] for key, own in trainer._named_optimizers.items() if own in value}
    return value


@functools.lru_cache(maxsize=256)
def _may_vary(kind: Any) -> bool:
    """Most attributes are ruled out by their type."""
    is_known = kind.__name__ in (*_PLAIN_DICTS, "Scheduler") or kind.__module__.startswith(
        ("torch", "tensorflow")
    )
    return is_known or (kind is not bool and issubclass(kind, Number))


def _varies(value: Any) -> bool:
    is_tensor = _is_torch(value) or _is_variable(value)
    is_number = isinstance(value, Number) and not isinstance(value, bool)
    return is_tensor or is_number or bool(_is_scheduler(value) and value.use_schedule)


def _put(trainer: Any, path: Path, value: Any) -> None:
    holder = vars(trainer) if len(path) == 1 else _attribute(trainer, path[0])
    if holder is None:
        return
    current = holder[path[-1]] if hasattr(holder, "default_factory") else holder.get(path[-1])
    if isinstance(value, Number) and (current is None or isinstance(current, Number)):
        holder[path[-1]] = value
    elif current is not None and np.size(value) == np.size(
        _read(trainer, current)
    ):  # Or it is scratch space.
        _write(trainer, current, value)


def _read(trainer: Any, holder: Any) -> Any:
    if isinstance(holder, Number):
        return holder
    if _is_scheduler(holder):
        return _read(trainer, holder.get_current_value())
    if _is_torch(holder):
        return holder.detach().cpu().numpy()
    if _is_variable(holder):
        return frameworks.read(trainer, holder)
    return [own.state_dict() for own in tree.flatten(holder)]


def _write(trainer: Any, holder: Any, value: Any) -> None:
    if _is_scheduler(holder):
        _write(trainer, holder.get_current_value(), value)
    elif _is_torch(holder):
        import torch

        holder.data.copy_(torch.as_tensor(np.require(value, requirements="W")).reshape(holder.shape))
    elif _is_variable(holder):
        frameworks.write(trainer, holder, value)
    elif not isinstance(holder, Number):  # The config may have turned a schedule into a constant.
        for own, state in zip(tree.flatten(holder), value):
            own.load_state_dict(copy.deepcopy(state))


def _target_networks(trainer: Any) -> List[List[Any]]:
    """The tensors of an old-stack policy's target network, for each GPU. A Learner's are in its modules."""
    return [
        list(network.state_dict().values())
        if trainer.framework == "torch"
        else frameworks.listed(network.variables)
        for network in releases.target_networks(trainer)
    ]


def _is_scheduler(value: Any) -> bool:
    return type(value).__name__ == "Scheduler"


def _is_torch(value: Any) -> bool:
    return type(value).__module__.startswith("torch") and hasattr(value, "requires_grad")


def _is_variable(value: Any) -> bool:
    return type(value).__module__.startswith("tensorflow") and hasattr(value, "assign")
