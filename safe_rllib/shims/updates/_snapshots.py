"""Copies of one policy's or Learner's weights and optimizer state, kept in its own process."""

import contextlib
import copy
from collections import deque
from typing import Any, Callable, Deque, List

import tree

from safe_rllib.core import frameworks, learners, releases
from safe_rllib.core.errors import ConfigError
from safe_rllib.core.patcher import attach

COPIES = 2
_COPIES = "_safe_rllib_copies"

Restore = Callable[[], None]


def forget(trainer: Any) -> None:
    vars(trainer).pop(_COPIES, None)


def save(trainer: Any) -> None:
    if _optimizers(trainer):
        copies: Deque[Restore] = vars(trainer).setdefault(_COPIES, deque(maxlen=COPIES))
        with _paused(trainer):
            copies.append(_copy_torch(trainer) if _is_torch(trainer) else _copy_tensorflow(trainer))


def rewind(trainer: Any, factor: float) -> None:
    """Load the older copy, and multiply the learning rate, scheduled or not, by `factor`."""
    copies = vars(trainer).get(_COPIES)
    if not copies:
        return
    while len(copies) > 1:
        copies.pop()
    with _paused(trainer):
        copies[0]()
        (_slow_torch if _is_torch(trainer) else _slow_tensorflow)(trainer, factor)
    if "_weights_seq_no" in vars(trainer):
        trainer._weights_seq_no += 1  # Workers ignore weights whose number they have seen.
    schedules = [(vars(trainer).get(name), "value") for name in ("_lr_schedule", "_lr2_schedule")]
    schedules += [
        (scheduler, "update") for scheduler in vars(trainer).get("_optimizer_lr_schedules", {}).values()
    ]
    for schedule, method in schedules:
        if schedule is not None:
            attach(schedule, method, lambda rate, _, args, kwargs: rate(*args, **kwargs) * factor)


def _paused(trainer: Any) -> Any:
    """An old-stack policy holds this lock while a learner thread updates it."""
    return vars(trainer).get("_lock") or contextlib.nullcontext()


def _is_learner(trainer: Any) -> bool:
    return "_params" in vars(trainer)


def _is_torch(trainer: Any) -> bool:
    return bool(trainer.framework == "torch")


def _optimizers(trainer: Any) -> List[Any]:
    optimizers = (
        learners.module_optimizers(trainer) if _is_learner(trainer) else vars(trainer).get("_optimizers")
    )
    return list(tree.flatten(optimizers or []))


def _networks(trainer: Any) -> List[Any]:
    if _is_learner(trainer):
        return list(filter(callable, learners.modules(trainer).values()))  # A heuristic module is not.
    return [trainer.model, *releases.target_networks(trainer)]


def _copy_torch(trainer: Any) -> Restore:
    tensors = [
        tensor for network in _networks(trainer) for tensor in (*network.parameters(), *network.buffers())
    ]
    optimizers = _optimizers(trainer)
    tensors += [p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]]
    values = {tensor: tensor.detach().clone() for tensor in set(tensors)}
    states = [{p: copy.deepcopy(state) for p, state in optimizer.state.items()} for optimizer in optimizers]

    def restore() -> None:
        for tensor, value in values.items():
            tensor.data.copy_(value)
        for optimizer, by_parameter in zip(optimizers, states):
            optimizer.state.clear()
            optimizer.state.update({p: copy.deepcopy(state) for p, state in by_parameter.items()})

    return restore


def _slow_torch(trainer: Any, factor: float) -> None:
    for optimizer in _optimizers(trainer):
        for group in optimizer.param_groups:
            group["lr"] *= factor
    if "cur_lr" in vars(trainer):
        trainer.cur_lr *= factor


def _copy_tensorflow(trainer: Any) -> Restore:
    _learning_rates(trainer)  # Fail now, not after hours.
    weights = [v for network in _networks(trainer) for v in frameworks.listed(network.variables)]
    saved = {id(variable): frameworks.read(trainer, variable) for variable in (*weights, *_moments(trainer))}

    def restore() -> None:
        for variable in (*weights, *_moments(trainer)):  # Moments made since the copy began at zero.
            frameworks.write(
                trainer,
                variable,
                saved[id(variable)] if id(variable) in saved else 0 * frameworks.read(trainer, variable),
            )

    return restore


def _slow_tensorflow(trainer: Any, factor: float) -> None:
    for rate in _learning_rates(trainer):
        frameworks.write(trainer, rate, frameworks.read(trainer, rate) * factor)


def _moments(trainer: Any) -> List[Any]:
    rates = set(map(id, _learning_rates(trainer)))
    return [
        v
        for optimizer in _optimizers(trainer)
        for v in frameworks.listed(optimizer.variables)
        if id(v) not in rates
    ]


def _learning_rates(trainer: Any) -> List[Any]:
    """The variables that hold them. TensorFlow 1's optimizers keep theirs under either private name."""
    names = ("learning_rate", "_lr", "_learning_rate")
    rates = [
        next((getattr(o, name) for name in names if hasattr(o, name)), None) for o in _optimizers(trainer)
    ]
    if not all(hasattr(rate, "assign") for rate in rates):
        raise ConfigError(
            "on_divergence='rewind' cannot lower this policy's learning rate: it is a constant."
        )
    return list(
        {id(rate): rate for rate in [*rates, vars(trainer).get("cur_lr")] if hasattr(rate, "assign")}.values()
    )
