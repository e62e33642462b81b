"""Makes a restored algorithm the one that was saved, in every process.

Symptom: after a resume, the return drops or training takes another course, with no error.
Cause: RLlib leaves the KL coefficient, SAC's alpha, target networks, schedules and the new stack's replay
buffer out of its state, and ignores restored weights that are older than the ones in use.
Upstream: https://github.com/ray-project/ray/issues/43266

What RLlib leaves out goes into a side file, which it ignores.
"""

import contextlib
import contextvars
import copy
import zlib
from typing import Any, Iterator, Optional

from safe_rllib.core import callers, releases
from safe_rllib.core.ledger import ledger_of
from safe_rllib.core.patcher import Args, Kwargs, Original, outermost_only
from safe_rllib.core.shim import Shim, Target, for_algorithms
from safe_rllib.shims.state import _run_state
from safe_rllib.shims.state._folder import FORMAT, Folder, check_format, folder_of
from safe_rllib.shims.state._run_state import State

SIDE_FILE = "safe_rllib_state.pkl"
_KEY = "safe_rllib_state"
_HOLD_EPISODES = ("StateBufferConnector", "ViewRequirementAgentConnector")
_FINGERPRINTED_BYTES = 2**16

# While a checkpoint is being read: a list that holds its side state, or nothing if it has none.
_reading: "contextvars.ContextVar[Optional[list[State]]]" = contextvars.ContextVar("reading", default=None)


def _fingerprint(folder: Folder) -> int:
    """Tells whether stock RLlib has saved over the checkpoint that the side file belongs to."""
    for name in ("algorithm_state.pkl", "algorithm_state.msgpack"):
        if folder.has(name):
            with folder.read(name) as file:
                file.seek(max(0, file.seek(0, 2) - _FINGERPRINTED_BYTES))
                return zlib.crc32(file.read())
    return 0


@outermost_only
def _save(wrapped: Original, algorithm: Any, args: Args, kwargs: Kwargs) -> Any:
    given = kwargs.get("state")
    if given:
        kwargs["state"] = {key: part for key, part in given.items() if key != _KEY}
    saved = wrapped(**kwargs)
    state = given.get(_KEY) if given else _run_state.capture(algorithm)
    folder = folder_of(kwargs.get("checkpoint_dir") or kwargs.get("path") or saved, kwargs.get("filesystem"))
    if state is not None and folder is not None:
        import ray

        with folder.write(SIDE_FILE) as file:
            ray.cloudpickle.dump(
                {"format": FORMAT, "fingerprint": _fingerprint(folder), "state": state}, file
            )
    return saved


def _read(folder: Optional[Folder]) -> "list[State]":
    if folder is None or not folder.has(SIDE_FILE):
        return []
    side = folder.unpickle(SIDE_FILE)
    check_format(side["format"], folder)
    return [side["state"]] if side["fingerprint"] == _fingerprint(folder) else []


@contextlib.contextmanager
def _opened(args: Args, kwargs: Kwargs) -> Iterator[None]:
    side = _reading.get()
    if side is None:
        is_part = kwargs.get("component") is not None
        side = (
            []
            if is_part
            else _read(folder_of(releases.checkpoint_argument(args, kwargs), kwargs.get("filesystem")))
        )
    token = _reading.set(side)
    try:
        yield
    finally:
        _reading.reset(token)


def _load(wrapped: Original, _: Any, args: Args, kwargs: Kwargs) -> Any:
    with _opened(args, kwargs):
        return wrapped(*args, **kwargs)


@outermost_only
def _restore(wrapped: Original, algorithm: Any, args: Args, kwargs: Kwargs) -> None:
    """For the methods that change the algorithm, whether from a state or from a checkpoint."""
    side = _reading.get()
    if side is None:
        kwargs["state"] = _unshared(kwargs["state"], _KEY, "local_replay_buffer")
    _run_state.prepare(algorithm)
    wrapped(*args, **kwargs)
    _run_state.apply(algorithm, kwargs["state"].get(_KEY) if side is None else next(iter(side), None))
    if side == [] and kwargs.get("component") is None:
        ledger_of(algorithm).remark(
            "stock checkpoint",
            "This checkpoint was written without safe_rllib. It may lack the KL coefficient, SAC's alpha, "
            "target networks, the position in schedules and the replay buffer, which then start anew.",
        )


def _restore_from_path(wrapped: Original, algorithm: Any, args: Args, kwargs: Kwargs) -> None:
    with _opened(args, kwargs):
        _restore(wrapped, algorithm, args, kwargs)


def _unshared(state: State, *keys: str) -> State:
    """A state that the caller keeps must share no memory with an algorithm that trains on."""
    return {key: copy.deepcopy(part) if key in keys else part for key, part in state.items()}


def _get_state(wrapped: Original, algorithm: Any, args: Args, kwargs: Kwargs) -> Any:
    state = wrapped(*args, **kwargs)
    is_whole = kwargs.get("components") is None and kwargs.get("not_components") is None
    if is_whole and not callers.is_inside("save_checkpoint", "save_to_path"):
        state[_KEY] = _run_state.capture(algorithm)
        state = _unshared(state, _KEY, "learner_group", "counters", "local_replay_buffer")
        worker = state.get("worker")
        for policy in worker.get("policy_states", {}).values() if isinstance(worker, dict) else ():
            policy["_optimizer_variables"] = copy.deepcopy(policy.get("_optimizer_variables"))
    return state


def _build(wrapped: Original, algorithm: Any, args: Args, kwargs: Kwargs) -> None:
    wrapped(*args, **kwargs)
    _run_state.note_as_built(algorithm)


def _set_worker_state(wrapped: Original, worker: Any, args: Args, kwargs: Kwargs) -> None:
    """A policy rebuilds its connectors. That loses open episodes, and hides the filter from the worker."""
    before = {name: releases.agent_connectors(own) for name, own in releases.loaded_policies(worker).items()}
    wrapped(*args, **kwargs)
    for name, policy in releases.loaded_policies(worker).items():
        kept = {type(own): own for own in before.get(name, ()) if type(own).__name__ in _HOLD_EPISODES}
        connectors = releases.agent_connectors(policy)
        connectors[:] = [kept.get(type(own), own) for own in connectors]
        for observation_filter in releases.connector_filters(policy):
            worker.filters[name] = observation_filter


_ALGORITHM = "ray.rllib.algorithms.algorithm:Algorithm"

SHIM = Shim(
    name="exact_restore",
    summary="Saves and restores what RLlib leaves out, and gives restored weights to every process.",
    targets=(
        Target(f"{_ALGORITHM}.__init__", _build),
        Target(f"{_ALGORITHM}.save_checkpoint", _save, ("checkpoint_dir",)),
        Target(
            "ray.rllib.utils.checkpoints:Checkpointable.save_to_path", for_algorithms(_save), since=(2, 33)
        ),
        Target(f"{_ALGORITHM}.load_checkpoint", _load),
        Target(f"{_ALGORITHM}.from_checkpoint", _load, since=(2, 1)),
        Target(f"{_ALGORITHM}.restore_from_path", _restore_from_path, since=(2, 33)),
        Target(f"{_ALGORITHM}.__getstate__", _get_state),
        Target(f"{_ALGORITHM}.__setstate__", _restore, ("state",)),
        Target(f"{_ALGORITHM}.get_state", _get_state, since=(2, 33)),
        Target(f"{_ALGORITHM}.set_state", _restore, ("state",), since=(2, 33)),
        Target(
            "ray.rllib.evaluation.rollout_worker:RolloutWorker.set_state", _set_worker_state, since=(2, 3)
        ),
    ),
)
