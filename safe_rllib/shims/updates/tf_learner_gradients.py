"""Skips a TensorFlow Learner's update of a module whose gradient is not finite, or whose square overflows.

Symptom: NaN weights and NaN actions, with no error.
Cause: `TfLearner.apply_gradients` applies whatever it is given.
Upstream: https://github.com/ray-project/ray/blob/releases/2.40.0/rllib/core/learner/tf/tf_learner.py
"""

import functools
from typing import Any, Dict, List

from safe_rllib.core import frameworks, learners
from safe_rllib.core.ledger import ledger_of
from safe_rllib.core.patcher import Args, Kwargs, Original, first_argument, intercept
from safe_rllib.core.shim import Shim, Target
from safe_rllib.shims.updates import _tensorflow
from safe_rllib.shims.updates._diagnosis import module_batch
from safe_rllib.shims.updates._tensorflow import Check, Skip

_GUARD = "_safe_rllib_guard"


class Guard:
    """One Learner's guard. A traced update keeps calling the guard that it was traced with."""

    def __init__(self) -> None:
        self.raw: Dict[Any, Any] = {}
        self.in_update = False
        self._skips: Dict[str, Skip] = {}
        self._statistics: Dict[str, List[Any]] = {}

    def update(self, learner: Any, batch: Any, run: Any) -> Any:
        module_ids = list(learners.module_optimizers(learner).keys() & learners.module_ids(batch))
        saved = {
            id_: [(v, v.read_value()) for v in self._moving_statistics(learner, id_)] for id_ in module_ids
        }
        self.in_update = True
        try:
            result = run()
        finally:
            self.in_update = False
        for module_id in self._skips:
            for variable, value in saved.get(module_id, ()):
                variable.assign(value)
        self.record(learner, batch, module_ids)
        return result

    def record(self, learner: Any, batch: Any, module_ids: List[str]) -> None:
        skips, self._skips = self._skips, {}
        for module_id in {*module_ids, *skips}:
            weights = functools.partial(_weights, learner, module_id)
            part = module_batch(batch, module_id) if module_id in skips else None
            _tensorflow.record(ledger_of(learner), module_id, skips.get(module_id), part, weights)

    def apply(self, original: Original, learner: Any, gradients: Dict[Any, Any]) -> None:
        """Call RLlib's own `apply_gradients`, unbound, once for each module whose gradients are sound."""
        raw, self.raw = self.raw, {}
        parameters = learners.module_parameters(learner)
        for module_id, optimizers in learners.module_optimizers(learner).items():
            final = [(gradients.get(ref), learner._params[ref]) for ref in parameters[module_id]]
            if all(gradient is None for gradient, _ in final):
                continue
            check = Check([*((raw.get(ref), learner._params[ref]) for ref in parameters[module_id]), *final])
            apply = functools.partial(original, learners.with_optimizers(learner, optimizers), gradients)
            self._run_if_sound_everywhere(module_id, apply, check, optimizers, final)

    def _run_if_sound_everywhere(self, module_id: str, apply: Any, check: Check, *context: Any) -> None:
        """An optimizer sums gradients over the Learners, so all of them must step or none."""
        tf = frameworks.tensorflow()

        def decide(strategy: Any, squares: Any) -> None:
            check.squares = strategy.reduce(tf.distribute.ReduceOp.SUM, squares, axis=None)
            _tensorflow.run_if(
                check.passes(*context),
                lambda: strategy.extended.call_for_each_replica(apply),
                check,
                lambda skip: self._skips.update({module_id: skip}),
            )

        tf.distribute.get_replica_context().merge_call(decide, args=(check.squares,))

    def _moving_statistics(self, learner: Any, module_id: str) -> List[Any]:
        if module_id not in self._statistics:
            self._statistics[module_id] = _tensorflow.moving_statistics(learner.module[module_id].variables)
        return self._statistics[module_id]


def _weights(learner: Any, module_id: str) -> Dict[str, Any]:
    return _tensorflow.by_name(learner._params[ref] for ref in learners.module_parameters(learner)[module_id])


def _guard_of(learner: Any) -> Guard:
    guard: Guard = vars(learner).setdefault(_GUARD, Guard())
    return guard


def _update(wrapped: Original, learner: Any, args: Args, kwargs: Kwargs) -> Any:
    return _guard_of(learner).update(learner, first_argument(args, kwargs), lambda: wrapped(*args, **kwargs))


def _update_minibatches(wrapped: Original, learner: Any, args: Args, kwargs: Kwargs) -> Any:
    """For the releases in which one minibatch's update is an attribute, not a method."""
    with intercept(learner, "_update_fn", lambda run, _, args, kwargs: _update(run, learner, args, kwargs)):
        return wrapped(*args, **kwargs)


def _compute_gradients(wrapped: Original, learner: Any, args: Args, kwargs: Kwargs) -> Any:
    gradients = wrapped(*args, **kwargs)
    _guard_of(learner).raw = dict(gradients)  # A copy, since clipping replaces the entries.
    return gradients


def _apply_gradients(wrapped: Any, learner: Any, args: Args, kwargs: Kwargs) -> None:
    guard = _guard_of(learner)
    guard.apply(wrapped.__func__, learner, first_argument(args, kwargs))
    if not guard.in_update:  # A user's own loop.
        guard.record(learner, {}, list(learners.module_optimizers(learner)))


def _target(method: str, wrapper: Any, since: Any = (2, 4), before: Any = (2, 49)) -> Target:
    path = f"ray.rllib.core.learner.tf.tf_learner:TfLearner.{method}"
    return Target(path, wrapper, since=since, before=before, needs="tensorflow")


SHIM = Shim(
    name="tf_learner_gradients",
    summary="Skips a TensorFlow Learner's update of a module whose gradient is not finite or overflows.",
    targets=(
        _target("update", _update_minibatches, before=(2, 6)),
        _target("_update", _update, since=(2, 6)),
        _target("compute_gradients", _compute_gradients),
        _target("apply_gradients", _apply_gradients),
    ),
)
