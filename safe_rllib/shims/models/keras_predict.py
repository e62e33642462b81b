"""Turns Keras's `predict` and `predict_on_batch` into differentiable calls, inside RLlib's passes only.

Symptom: "Detected a variable being created during an eager forward pass", "No gradient defined for operation
'IteratorGetNext'", "You must feed a value for placeholder", or "you should specify the `steps` argument".
Cause: these methods run a loop of their own and return numpy arrays, which no gradient can pass.
Upstream: https://www.tensorflow.org/api_docs/python/tf/keras/Model#predict
"""

import contextlib
import functools
import weakref
from typing import Any, List, NamedTuple, Set, Tuple

import numpy as np
import tree

from safe_rllib.core import frameworks
from safe_rllib.core.errors import ModelError
from safe_rllib.core.ledger import find, ledger_of
from safe_rllib.core.patcher import Args, Kwargs, Original, intercept
from safe_rllib.core.shim import Shim, Target
from safe_rllib.shims.models import _passes, _tape
from safe_rllib.shims.models._passes import Site


class Frozen(NamedTuple):
    layers: List[Any]
    flags: Tuple[bool, ...]  # Whether the model and each of those layers was trainable.
    variables: List[Any]  # Those of frozen layers that RLlib would train all the same.
    is_all: bool


_sites: "weakref.WeakKeyDictionary[Any, Set[Site]]" = weakref.WeakKeyDictionary()
_frozen: "weakref.WeakKeyDictionary[Any, Frozen]" = weakref.WeakKeyDictionary()


def _frozen_in(model: Any) -> Frozen:
    known = _frozen.get(model)
    if known is not None and known.flags == (model.trainable, *[layer.trainable for layer in known.layers]):
        return known
    if not model.built:
        return Frozen([], (), [], False)
    layers = [layer for layer in model.submodules if hasattr(layer, "trainable")]
    flags = tuple(layer.trainable for layer in (model, *layers))
    variables = [variable for variable in model.non_trainable_weights if variable.trainable]
    known = _frozen[model] = Frozen(layers, flags, variables, not model.trainable_weights)
    return known


def call(model: Any, inputs: Any) -> Any:
    """`model(inputs, training=False)`. Gradients pass through frozen layers, but not into their weights."""
    frozen = _frozen_in(model)
    if not frozen.variables and not frozen.is_all:
        return model.predict_step((inputs,))
    tf = frameworks.tensorflow()
    with contextlib.ExitStack() as stack:
        if tf.compat.v1.executing_eagerly_outside_functions():
            stack.callback(_set_trainable, frozen.variables, True)
            _set_trainable(frozen.variables, False)  # A tape records only those that are.
        else:
            for variable in frozen.variables:
                for read in ("_read_variable_op", "sparse_read"):
                    stack.enter_context(intercept(variable, read, _stop_gradient))
        outputs = model.predict_step((inputs,))
    if frozen.is_all and tf.executing_eagerly() and not _tape.is_on_tape([outputs]):
        return tf.nest.map_structure(
            np.array, outputs
        )  # As Keras returns it, since there is no gradient to lose.
    return outputs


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
    for leaf in () if tf.is_tensor(kwargs["x"]) else tree.flatten(kwargs["x"]):
        if isinstance(leaf, (tf.data.Dataset, tf.keras.utils.Sequence)) or hasattr(leaf, "__next__"):
            return f"a {type(leaf).__name__} as its input"
    return ""


def _announce(site: Site) -> None:
    from ray.rllib.evaluation.rollout_worker import get_global_worker

    ledger, worker = find(None), get_global_worker()
    if ledger is None and worker is not None and worker.worker_index:
        return  # The algorithm's own process builds the same model.
    (ledger or ledger_of(_announce)).remark(
        str(site),
        f"The model calls Keras's predict or predict_on_batch at {site}, which no gradient can pass. It "
        "runs as `model(inputs, training=False)` instead, and returns tensors. Change that line to the same.",
    )


def _predict(wrapped: Original, model: Any, args: Args, kwargs: Kwargs) -> Any:
    site = _passes.site_in_pass(_passes.here())
    if site is None:
        return wrapped(**kwargs)
    objection = _objection(kwargs)
    if objection:
        raise ModelError(
            f"The model calls Keras's predict with {objection} at {site}. In RLlib's forward and loss "
            "passes it must be one differentiable call, which cannot honour that.\n"
            "Next step: write `model(inputs, training=False)`, with tensors as inputs."
        )
    sites = _sites.setdefault(model, set())
    if site.file and site not in sites:
        sites.add(site)
        _announce(site)
    watch, inputs = _tape.current.get(), kwargs["x"]
    if watch is None:
        return call(model, inputs)
    return watch.predict(model, inputs, site, functools.partial(call, model, inputs))


SHIM = Shim(
    name="keras_predict",
    summary="Turns Keras's predict and predict_on_batch into differentiable calls inside RLlib's passes.",
    targets=tuple(
        Target(f"{{keras}}.engine.{module}:Model.{method}", _predict, ("x",), needs="Keras 2")
        for module in ("training", "training_v1")  # A static graph uses the second.
        for method in ("predict", "predict_on_batch")
    ),
)
