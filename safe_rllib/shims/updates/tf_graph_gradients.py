"""Skips a static-graph policy's update whose gradient is not finite, or whose square overflows.

Symptom: NaN weights and NaN actions, with no error.
Cause: the apply operation runs whatever the gradients hold. With `grad_clip`, PPO turns NaN into
zero first, so that a dead run looks healthy.
Upstream: https://github.com/ray-project/ray/blob/master/rllib/policy/tf_policy.py

The graph gains only standard operations and no variable, so exports and checkpoints stay as they are.
"""

import contextlib
import contextvars
import functools
from typing import Any, Callable, Dict, Iterator, List, Optional

import numpy as np
import tree

from safe_rllib.core import frameworks
from safe_rllib.core.ledger import ledger_of, policy_id_of
from safe_rllib.core.patcher import Args, Kwargs, Original, View, attach, intercept
from safe_rllib.core.sessions import Runner
from safe_rllib.core.shim import Shim, Target
from safe_rllib.shims.updates import _tensorflow
from safe_rllib.shims.updates._tensorflow import Check, Pair, pairs_in

_being_built: "contextvars.ContextVar[Optional[Gate]]" = contextvars.ContextVar("gate", default=None)


class Gate:
    """Makes a policy's apply operations conditional, and fetches the decision along with each update."""

    def __init__(self, policy: Any) -> None:
        self.raw: List[Pair] = []
        self.check: Optional[Check] = None
        self._policy = policy
        self._run = Runner()

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        token = _being_built.set(self)
        try:
            yield
        finally:
            _being_built.reset(token)

    def build_if_sound(self, build: Callable[[], Any], final: List[Pair]) -> Any:
        """Operations that wait for the dead side of a switch do not run. That costs less than a `cond`."""
        tf = frameworks.tensorflow()
        if self.check is None:
            self.check = Check([*self.raw, *final])
            passes = self.check.passes(self._policy._optimizers, final)
            skipped, applied = tf.raw_ops.Switch(data=self.check.squares, pred=passes)
            self._skipped, self._applied = tf.identity(skipped), tf.identity(applied)
            with tf.control_dependencies([self._applied]):
                nothing = tf.zeros(0)
            self._bad_squares = tf.raw_ops.Merge(inputs=[self._skipped, nothing]).output
            self._statistics = _tensorflow.moving_statistics(tf.compat.v1.global_variables())
        with tf.control_dependencies([self._applied]):
            operations = [op for op in tree.flatten(build()) if op is not None]
        with tf.control_dependencies(operations):
            done = tf.identity(self._applied)
        return tf.group(tf.raw_ops.Merge(inputs=[self._skipped, done]).output)

    def watch(self, session: Any, batch: Any) -> Any:
        """A stand-in for `session` that records the outcome of the update which it runs."""

        def run(fetches: Any, **kwargs: Any) -> Any:
            assert self.check is not None
            saved = session.run(self._statistics) if self._statistics else []
            results, squares = self._run(session, [fetches, self._bad_squares], **kwargs)
            skip = list(zip(self.check.names, squares.tolist())) if len(squares) else None
            if skip:
                for variable, value in zip(self._statistics, saved):
                    frameworks.load(session, variable, value)
            policy = self._policy
            _tensorflow.record(ledger_of(policy), policy_id_of(policy), skip, batch, self._weights)
            return results

        return View(session, run=run)

    def _weights(self) -> Any:
        variables = (variable for _, variable in pairs_in(self._policy._grads_and_vars))
        return self._policy.get_session().run(_tensorflow.by_name(variables))

    def learn_on_batch(self, wrapped: Original, _: Any, args: Args, kwargs: Kwargs) -> Any:
        builder, batch = args
        builder.session = self.watch(builder.session, batch)
        return wrapped(*args, **kwargs)

    def apply_gradients(self, wrapped: Original, _: Any, args: Args, kwargs: Kwargs) -> Any:
        """Gradients that were computed elsewhere come with no batch, so their norms are fed in too."""
        assert self.check is not None
        builder, gradients = args
        fetch = wrapped(*args, **kwargs)
        squares = np.zeros(len(self.check.names), np.float32)
        for (_, variable), gradient in zip(pairs_in(self._policy._grads_and_vars), gradients):
            values = np.asarray(getattr(gradient, "values", gradient), np.float32)
            squares[self.check.names.index(variable.name)] = np.vdot(values, values)
        builder.add_feed_dict({self.check.squares: squares})
        builder.session = self.watch(builder.session, {})
        return fetch


def _initialize_loss(wrapped: Original, policy: Any, args: Args, kwargs: Kwargs) -> None:
    gate = Gate(policy)

    def build_apply_op(build: Original, _: Any, args: Args, kwargs: Kwargs) -> Any:
        return gate.build_if_sound(
            functools.partial(build, *args, **kwargs), pairs_in(policy._grads_and_vars)
        )

    with gate.building(), intercept(policy, "build_apply_op", build_apply_op):
        wrapped(*args, **kwargs)
    if gate.check is not None:  # With several devices, only the towers apply gradients.
        attach(policy, "_build_learn_on_batch", gate.learn_on_batch)
        attach(policy, "_build_apply_gradients", gate.apply_gradients)


def _build_towers(wrapped: Original, towers: Any, args: Args, kwargs: Kwargs) -> None:
    policy = kwargs["policy"]
    gate = Gate(policy)
    loaded: Dict[str, Any] = {}

    def apply_gradients(build: Original, _: Any, args: Args, kwargs: Kwargs) -> Any:
        if _being_built.get() is not gate:  # A tower's copy of the policy, which is never run.
            return build(*args, **kwargs)
        final = pairs_in([tower.grads for tower in towers._towers])
        return gate.build_if_sound(functools.partial(build, *args, **kwargs), final)

    def load_data(load: Original, _: Any, args: Args, kwargs: Kwargs) -> Any:
        """Keep hold of the batch for a diagnosis, since the towers have it only on their devices."""
        paths = (
            "/".join(map(str, path)) for path, _ in tree.flatten_with_path(policy._loss_input_dict_no_rnn)
        )
        loaded.update(zip(paths, kwargs["inputs"]))
        return load(*args, **kwargs)

    def optimize(run: Original, _: Any, args: Args, kwargs: Kwargs) -> Any:
        session, offset = args
        return run(gate.watch(session, loaded), offset)

    with gate.building(), contextlib.ExitStack() as stack:
        for optimizer in policy._optimizers:
            stack.enter_context(intercept(optimizer, "apply_gradients", apply_gradients))
        wrapped(*args, **kwargs)
    attach(towers, "load_data", load_data)
    attach(towers, "optimize", optimize)


def _record_gradients(wrapped: Original, optimizer: Any, args: Args, kwargs: Kwargs) -> Any:
    pairs, gate = wrapped(*args, **kwargs), _being_built.get()
    if gate is not None:
        gate.raw += pairs
    return pairs


SHIM = Shim(
    name="tf_graph_gradients",
    summary="Skips a static-graph policy's update if its gradient is not finite or its square overflows.",
    targets=tuple(
        Target(path, wrapper, parameters, needs="tensorflow")
        for path, wrapper, parameters in (
            ("ray.rllib.policy.tf_policy:TFPolicy._initialize_loss", _initialize_loss, ()),
            ("ray.rllib.policy.dynamic_tf_policy:TFMultiGPUTowerStack.__init__", _build_towers, ("policy",)),
            ("tensorflow.python.training.optimizer:Optimizer.compute_gradients", _record_gradients, ()),
        )
    ),
)
