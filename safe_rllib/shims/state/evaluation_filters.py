"""Gives the local evaluation worker the observation filter that training has built up.

Symptom: evaluation returns are far below those of training, with a `MeanStdFilter`.
Cause: RLlib sends the filter to remote evaluation workers only.
Upstream: https://github.com/ray-project/ray/blob/master/rllib/env/env_runner_group.py
"""

import copy
from typing import Any

from safe_rllib.core import releases
from safe_rllib.core.ledger import ledger_of
from safe_rllib.core.patcher import Args, Kwargs, Original
from safe_rllib.core.shim import Shim, Target


def _sync_filters(training: Any, evaluation: Any) -> bool:
    pairs = [(own, training.filters.get(name)) for name, own in evaluation.filters.items()]
    pairs = [
        (own, other) for own, other in pairs if type(own) is type(other) and type(own).__name__ != "NoFilter"
    ]
    for own, other in pairs:
        own.sync(other.as_serializable())
    return bool(pairs)


def _sync_connectors(training: Any, evaluation: Any) -> bool:
    state = {name: own for name, own in training.get_state().items() if own}
    evaluation.set_state(copy.deepcopy(state))
    return any("Filter" in name for name in state)


def _evaluate(wrapped: Original, algorithm: Any, args: Args, kwargs: Kwargs) -> Any:
    workers = {
        bool(releases.config_of(worker)["in_evaluation"]): worker
        for worker in releases.local_workers(algorithm)
    }
    training, evaluation = workers.get(False), workers.get(True)
    has_synced = False
    if hasattr(training, "filters") and hasattr(evaluation, "filters"):
        has_synced = _sync_filters(training, evaluation)
    elif evaluation is not None and releases.has_checkpointable_runners(algorithm):
        pipeline = (
            vars(algorithm).get("env_to_module_connector") if training is None else training._env_to_module
        )
        if pipeline is not None and evaluation.config.get("broadcast_env_runner_states", True):
            has_synced = _sync_connectors(pipeline, evaluation._env_to_module)
    if has_synced and not releases.actors_of(releases.worker_groups(algorithm)[-1]):
        ledger_of(algorithm).remark(
            "evaluation filter",
            "Evaluation uses the training's observation filter, which stock RLlib leaves out.",
        )
    return wrapped(*args, **kwargs)


SHIM = Shim(
    name="evaluation_filters",
    summary="Gives the local evaluation worker the observation filter that training has built up.",
    corrects=True,
    targets=(Target("ray.rllib.algorithms.algorithm:Algorithm.evaluate", _evaluate),),
)
