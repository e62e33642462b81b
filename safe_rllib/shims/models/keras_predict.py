"""Turns Keras's `predict` and `predict_on_batch` into differentiable calls, inside RLlib's passes only.

Symptom: "Detected a variable being created during an eager forward pass", "No gradient defined for operation
'IteratorGetNext'", "You must feed a value for placeholder", or "you should specify the `steps` argument".
Cause: these methods run a loop of their own and return numpy arrays, which no gradient can pass.
Upstream: https://www.tensorflow.org/api_docs/python/tf/keras/Model#predict
"""

import contextlib
import functools
import itertools
import operator
import sys
from typing import Any, List, Set

import numpy as np
import tree

from safe_rllib.core import frameworks
from safe_rllib.core.errors import ModelError
from safe_rllib.core.ledger import Ledger, find
from safe_rllib.core.options import Options
from safe_rllib.core.patcher import Args, Kwargs, Original, Undo, intercept
from safe_rllib.core.shim import Shim, Target
from safe_rllib.shims.models import _passes, _tape
from safe_rllib.shims.models._passes import Site

_KNOWN = "_safe_rllib_known"
_IS_TRAINABLE = operator.itemgetter("_trainable")

_without_algorithm = Ledger(Options())


class Known:
    """What is known of one Keras model. Finding it out in each call would cost more than a small model."""

    def __init__(self, model: Any) -> None:
        from tensorflow.python import pywrap_tfe
        from tensorflow.python.eager import context

        self.has_no_tape, self.is_eager = pywrap_tfe.TFE_Py_TapeSetIsEmpty, context.executing_eagerly
        self.sites: Set[Site] = set()
        self.has_own_step = not model.predict_step.__module__.startswith(frameworks.keras_2_package())
        self.frozen: List[Any] = []  # The variables of frozen layers that RLlib would train all the same.
        self.is_constant = False  # It has no variable that a tape would record.
        self._attributes: List[Any] = []  # Of each of its layers.
        self._flags: List[bool] = []

    def update(self, model: Any) -> None:
        if self._flags and self._flags == [*map(_IS_TRAINABLE, self._attributes)]:
            return
        if model.built:
            self._attributes = [own for own in map(vars, (model, *model.submodules)) if "_trainable" in own]
            self._flags = [*map(_IS_TRAINABLE, self._attributes)]
            self.frozen = [variable for variable in model.non_trainable_weights if variable.trainable]
            self.is_constant = not self.frozen and not model.trainable_weights


def call(model: Any, inputs: Any, known: Known) -> Any:
    """`model(inputs, training=False)`. Gradients pass through frozen layers, but not into their weights."""
    known.update(model)
    needs_freezing = known.frozen and not (known.has_no_tape() and known.is_eager())
    thaw = _freeze(known.frozen) if needs_freezing else None
    try:
        outputs = model.predict_step((inputs,)) if known.has_own_step else model(inputs, training=False)
    finally:
        if thaw is not None:
            thaw()
    if known.is_constant and known.is_eager() and not _tape.is_on_tape([outputs]):
        return tree.map_structure(np.array, outputs)  # As Keras returns it: there is no gradient to lose.
    return outputs


def _freeze(variables: List[Any]) -> Undo:
    if not variables[0]._in_graph_mode:
        _set_trainable(variables, False)  # A tape records only those that are.
        return lambda: _set_trainable(variables, True)
    with contextlib.ExitStack() as stack:
        for variable, read in itertools.product(variables, ("_read_variable_op", "sparse_read")):
            stack.enter_context(intercept(variable, read, _stop_gradient))
        return stack.pop_all().close


def _set_trainable(variables: List[Any], is_trainable: bool) -> None:
    for variable in variables:
        variable._trainable = is_trainable


def _stop_gradient(read: Original, _: Any, args: Args, kwargs: Kwargs) -> Any:
    return frameworks.tensorflow().stop_gradient(read(*args, **kwargs))


def _objection(kwargs: Kwargs) -> str:
    """What a single call of the model cannot honour. `batch_size` and `verbose` do not change the result."""
    tf, steps = frameworks.tensorflow(), kwargs.get("steps")
    if kwargs.get("callbacks"):
        return "callbacks"
    if steps is not None and (steps != 1 or kwargs["batch_size"] is not None):
        return f"steps={steps}"
    for leaf in tree.flatten(kwargs["x"]):
        if isinstance(leaf, (tf.data.Dataset, tf.keras.utils.Sequence)) or hasattr(leaf, "__next__"):
            return f"a {type(leaf).__name__} as its input"
    return ""


def _announce(site: Site) -> None:
    from ray.rllib.evaluation.rollout_worker import get_global_worker

    ledger, worker = find(None), get_global_worker()
    if ledger is None and worker is not None and worker.worker_index:
        return  # The algorithm's own process builds the same model.
    (ledger or _without_algorithm).remark(
        str(site),
        f"The model calls Keras's predict or predict_on_batch at {site}, which no gradient can pass. It "
        "runs as `model(inputs, training=False)` instead, and returns tensors. Change that line to the same.",
    )


def _predict(wrapped: Original, model: Any, args: Args, kwargs: Kwargs) -> Any:
    site = _passes.site_in_pass(sys._getframe(3))  # Past our own frames.
    if site is None:
        return wrapped(**kwargs)
    inputs = kwargs["x"]
    is_plain = hasattr(inputs, "dtype") and kwargs.get("steps") is None and not kwargs.get("callbacks")
    objection = "" if is_plain else _objection(kwargs)
    if objection:
        raise ModelError(
            f"The model calls Keras's predict with {objection} at {site}. In RLlib's forward and loss "
            "passes it must be one differentiable call, which cannot honour that.\n"
            "Next step: write `model(inputs, training=False)`, with tensors as inputs."
        )
    known = model.__dict__.get(_KNOWN) or vars(model).setdefault(_KNOWN, Known(model))
    if site not in known.sites and site.file:
        known.sites.add(site)
        _announce(site)
    watch = _tape.current.get()
    if watch is None:
        return call(model, inputs, known)
    return watch.predict(model, inputs, site, functools.partial(call, model, inputs, known))


SHIM = Shim(
    name="keras_predict",
    summary="Turns Keras's predict and predict_on_batch into differentiable calls inside RLlib's passes.",
    targets=tuple(
        Target(f"{{keras}}.engine.{module}:Model.{method}", _predict, ("x",), needs="Keras 2")
        for module in ("training", "training_v1")  # A static graph uses the second.
        for method in ("predict", "predict_on_batch")
    ),
)
