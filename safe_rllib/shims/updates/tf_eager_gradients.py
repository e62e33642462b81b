"""Skips a tf2 policy's update, traced or not, whose gradient is not finite or whose square overflows.

Symptom: NaN weights and NaN actions, with no error.
Cause: `_apply_gradients_helper` applies whatever it is given. With `grad_clip`, PPO turns NaN into
zero first, so that a dead run looks healthy.
Upstream: https://github.com/ray-project/ray/blob/master/rllib/policy/eager_tf_policy_v2.py

Many eager policy classes are made at run time, so the guard is attached to each policy as it is built.
"""

import contextvars
from typing import Any, List, Optional

import tree

from safe_rllib.core import frameworks
from safe_rllib.core.ledger import ledger_of, policy_id_of
from safe_rllib.core.patcher import Args, Kwargs, Original, View, attach, first_argument, intercept
from safe_rllib.core.shim import Shim, Target
from safe_rllib.shims.updates import _tensorflow
from safe_rllib.shims.updates._tensorflow import Check, Pair, Skip, pairs_in

_raw_gradients: "contextvars.ContextVar[Optional[List[Pair]]]" = contextvars.ContextVar("raw", default=None)


class Guard:
    """One policy's guard. A traced update keeps calling the guard that it was traced with."""

    def __init__(self, policy: Any) -> None:
        self._policy = policy
        self._skips: List[Skip] = []
        self._statistics: Optional[List[Any]] = None

    def learn_on_batch(self, wrapped: Original, _: Any, args: Args, kwargs: Kwargs) -> Any:
        saved = [(variable, variable.read_value()) for variable in self._moving_statistics()]
        token = _raw_gradients.set([])
        try:
            with intercept(self._policy, "_apply_gradients_helper", self._apply_if_sound):
                result = wrapped(*args, **kwargs)
        finally:
            _raw_gradients.reset(token)
        if self._skips:
            for variable, value in saved:
                variable.assign(value)
        self._record(first_argument(args, kwargs))
        return result

    def apply_gradients(self, wrapped: Original, _: Any, args: Args, kwargs: Kwargs) -> None:
        """For gradients that were computed elsewhere, as in A3C."""
        tf = frameworks.tensorflow()
        gradients = [None if g is None else tf.convert_to_tensor(g) for g in first_argument(args, kwargs)]
        self._run_if_sound(lambda: wrapped(*args, **kwargs), list(zip(gradients, self._variables(True))))
        self._record({})

    def _apply_if_sound(self, wrapped: Original, _: Any, args: Args, kwargs: Kwargs) -> None:
        self._run_if_sound(lambda: wrapped(*args, **kwargs), pairs_in(first_argument(args, kwargs)))

    def _run_if_sound(self, apply: Any, final: List[Pair]) -> None:
        raw = _raw_gradients.get() or []
        check = Check([*raw, *final])
        raw.clear()  # An update that creates variables is traced twice.
        _tensorflow.run_if(check.passes(self._policy._optimizers, final), apply, check, self._skips.append)

    def _record(self, batch: Any) -> None:
        policy, skip = self._policy, self._skips.pop() if self._skips else None
        _tensorflow.record(
            ledger_of(policy),
            policy_id_of(policy),
            skip,
            batch,
            lambda: _tensorflow.by_name(self._variables(True)),
        )

    def _variables(self, trainable: bool, model: Any = None) -> List[Any]:
        model = model or self._policy.model
        return frameworks.listed(model.trainable_variables if trainable else model.variables)

    def _moving_statistics(self) -> List[Any]:
        if self._statistics is None:
            models = (self._policy.model, vars(self._policy).get("target_model"))
            variables = [variable for model in models if model for variable in self._variables(False, model)]
            self._statistics = _tensorflow.moving_statistics(variables)
        return self._statistics


def _attach_guard(wrapped: Original, policy: Any, args: Args, kwargs: Kwargs) -> None:
    wrapped(*args, **kwargs)
    is_eager = hasattr(type(policy), "_apply_gradients_helper")
    if is_eager and "learn_on_batch" not in vars(policy):
        guard = Guard(policy)
        attach(policy, "learn_on_batch", guard.learn_on_batch)
        attach(policy, "apply_gradients", guard.apply_gradients)


def _record_tape(wrapped: Original, _: Any, args: Args, kwargs: Kwargs) -> Any:
    """A policy that clips takes its gradients from this tape."""
    tape, raw = kwargs["tape"], _raw_gradients.get()
    if raw is None:
        return wrapped(tape=tape)

    def gradient(target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        gradients = tape.gradient(target, sources, *args, **kwargs)
        pairs = zip(tree.flatten(gradients), tree.flatten(sources))
        raw.extend(pair for pair in pairs if hasattr(pair[1], "assign"))  # Variables, not watched inputs.
        return gradients

    return wrapped(tape=View(tape, gradient=gradient))


SHIM = Shim(
    name="tf_eager_gradients",
    summary="Skips a tf2 policy's update if its gradient is not finite or its square overflows.",
    targets=(
        Target("ray.rllib.policy.policy:Policy.__init__", _attach_guard, needs="tensorflow"),
        Target(
            "ray.rllib.policy.eager_tf_policy:_OptimizerWrapper.__init__",
            _record_tape,
            ("tape",),
            needs="tensorflow",
        ),
    ),
)
