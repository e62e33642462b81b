"""What an algorithm needs, beyond RLlib's own state, to go on as the same run. It is plain data."""

import copy
import functools
from typing import Any, Dict, List, Optional

from safe_rllib.core import releases, remote
from safe_rllib.shims.state import _trainers

State = Dict[str, Any]

_WITHOUT_WEIGHTS = {"not_components": ["rl_module"]}


def note_as_built(algorithm: Any) -> None:
    for policy in _policies(algorithm).values():
        _trainers.note_as_built(policy)
    _on_learners(algorithm, _trainers.note_as_built)


def capture(algorithm: Any) -> State:
    """Parts of it share their memory with the algorithm."""
    state: State = {
        "totals": {name: vars(algorithm).get(name) for name in releases.TUNE_TOTALS},
        "counters": dict(algorithm._counters),
        "policies": {name: _trainers.capture(policy) for name, policy in _policies(algorithm).items()},
        "learner": next(iter(_on_learners(algorithm, _trainers.capture)), None),
    }
    local = _training_workers(algorithm)
    if not releases.has_checkpointable_runners(algorithm):
        state["global_vars"] = vars(local[0]).get("global_vars") if local else None
        return state
    if local:
        state["runner"] = local[0].get_state(**_WITHOUT_WEIGHTS)
    else:
        actors = [
            actor for group in releases.worker_groups(algorithm)[:1] for actor in releases.actors_of(group)
        ]
        states = remote.visit(actors[:1], lambda runner: runner.get_state(**_WITHOUT_WEIGHTS))
        state["runner"] = next(iter(states.values()), {})
    if algorithm.local_replay_buffer is not None and algorithm.config.get("store_buffer_in_checkpoints"):
        state["replay_buffer"] = algorithm.local_replay_buffer.get_state()
    return state


def prepare(algorithm: Any) -> None:
    """Learners and runners ignore weights whose number is not above that of the ones they have."""
    if releases.has_checkpointable_runners(algorithm):
        _on_learners(algorithm, _forget_number)
        _on_workers(algorithm, _forget_number)


def apply(algorithm: Any, state: Optional[State]) -> None:
    """Call this after RLlib has restored its own state. `None` stands for a checkpoint that has no more."""
    if state is not None:
        vars(algorithm).update(state["totals"])
        algorithm._counters = copy.copy(algorithm._counters)
        algorithm._counters.clear()
        algorithm._counters.update(state["counters"])
        if state.get("global_vars"):
            _on_workers(algorithm, functools.partial(_set_global_vars, state["global_vars"]))
        for name, policy in _policies(algorithm).items():
            if name in state["policies"]:
                _trainers.apply(policy, state["policies"][name])
        if state["learner"] is not None:
            _on_learners(algorithm, functools.partial(_trainers.apply, state=state["learner"]))
    if releases.has_checkpointable_runners(algorithm):
        _apply_to_runners(algorithm, state or {})
    elif releases.learner_groups(algorithm):
        releases.sync_weights(algorithm)


def _apply_to_runners(algorithm: Any, state: State) -> None:
    has_buffer = "replay_buffer" in state and algorithm.local_replay_buffer is not None
    if has_buffer:
        buffer = algorithm.local_replay_buffer
        getattr(buffer, "episodes", []).clear()  # Or it keeps them, in place of the saved ones.
        buffer.set_state(state["replay_buffer"])
    runner = state.get("runner", {})
    for name in ("env_to_module_connector", "module_to_env_connector"):
        if name in runner and vars(algorithm).get(name) is not None:  # It has these in place of a runner.
            getattr(algorithm, name).set_state(runner[name])
    numbers = _on_workers(algorithm, functools.partial(_set_runner, runner, has_buffer))
    behind = [actor for actor, number in numbers.items() if not number]
    if behind and any(_on_learners(algorithm, lambda learner: vars(learner).get("_weights_seq_no"))):
        # RLlib sends no weights to a runner that is busy.
        weights = algorithm.learner_group.get_state(components="learner/rl_module", inference_only=True)
        remote.visit(behind, functools.partial(_set_weights, weights["learner"]))


def _set_runner(state: State, ends_episodes: bool, runner: Any) -> int:
    runner.set_state(copy.deepcopy(state))
    releases.mark_steps_as_reported(runner)
    if ends_episodes:  # The buffer could not join their next steps to what it holds of them.
        runner._needs_initial_reset = True
    return int(runner._weights_seq_no)


def _set_weights(state: State, runner: Any) -> None:
    runner.set_state({key: state[key] for key in ("rl_module", "weights_seq_no") if key in state})


def _set_global_vars(global_vars: State, worker: Any) -> None:
    worker.set_global_vars({"timestep": global_vars.get("timestep", 0)})


def _forget_number(holder: Any) -> None:
    if "_weights_seq_no" in vars(holder):
        holder._weights_seq_no = 0
    if "_learner_state_queue" in vars(holder):  # IMPALA's copies of the weights, waiting to be sent.
        holder._learner_state_queue.queue.clear()
        holder._learner_state = None


def _training_workers(algorithm: Any) -> List[Any]:
    return [
        worker
        for worker in releases.local_workers(algorithm)
        if not releases.config_of(worker)["in_evaluation"]
    ]


def _policies(algorithm: Any) -> Dict[str, Any]:
    return {
        name: own
        for worker in _training_workers(algorithm)
        for name, own in releases.loaded_policies(worker).items()
    }


def _on_learners(algorithm: Any, action: Any) -> List[Any]:
    actors = releases.remote_learners(algorithm) if releases.learner_groups(algorithm) else []
    return [
        *map(action, releases.local_learners(algorithm)),
        *remote.visit(actors, action, needs_all=True).values(),
    ]


def _on_workers(algorithm: Any, action: Any) -> Dict[Any, Any]:
    """Returns the answers of the remote ones."""
    for worker in releases.local_workers(algorithm):
        action(worker)
    return remote.visit(releases.remote_workers(algorithm), action)
