"""Gathers the evidence of which variables one eager or traced TensorFlow update uses and trains."""

import contextlib
import contextvars
from typing import Any, Callable, Dict, Iterable, List, NamedTuple, Optional, Sequence, Set

import tree

from safe_rllib.core import frameworks
from safe_rllib.core.patcher import Args, Kwargs, Original, intercept, intercept_shared
from safe_rllib.shims.models import _passes
from safe_rllib.shims.models._findings import Evidence, Problem, cut, ids
from safe_rllib.shims.models._parts import Part
from safe_rllib.shims.models._passes import Site

current: "contextvars.ContextVar[Optional[Watch]]" = contextvars.ContextVar("watch", default=None)


class Prediction(NamedTuple):
    inputs: List[Any]
    outputs: List[Any]
    site: Site


def is_layer(value: Any) -> bool:
    from ray.rllib.models.modelv2 import ModelV2

    return isinstance(value, (ModelV2, frameworks.tensorflow().Module))


def frozen(parts: Iterable[Part]) -> Set[int]:
    """Freezing a Keras layer leaves its variables marked as trainable."""
    layers = [
        part.value for part in parts if isinstance(part.value, frameworks.tensorflow().keras.layers.Layer)
    ]
    return ids(weight for layer in layers if layer.built and not layer.trainable for weight in layer.weights)


def is_on_tape(tensors: Sequence[Any]) -> bool:
    """Whether a tape that is recording could give a gradient through any of these."""
    from tensorflow.python import pywrap_tfe

    return bool(pywrap_tfe.TFE_Py_TapeSetShouldRecordBackprop(_floats(tensors)))


def _floats(structure: Any) -> List[Any]:
    tensor = frameworks.tensorflow().Tensor
    return [leaf for leaf in tree.flatten(structure) if isinstance(leaf, tensor) and leaf.dtype.is_floating]


class Watch(contextlib.ExitStack):
    """Borrows RLlib's own tape, and sees where the user's code leaves it."""

    def __init__(self) -> None:
        super().__init__()
        self.tape: Any = None
        self._losses: List[Any] = []
        self._optimized: Set[int] = set()
        self._reached: Set[int] = set()
        self._made_at: Dict[int, Site] = {}
        self._made: List[Any] = []  # It keeps them alive, so that their ids stay theirs.
        self._stopped: Dict[Site, Any] = {}
        self._read: Dict[Site, Any] = {}
        self._predictions: Dict[int, Prediction] = {}  # The latest of each Keras model.
        self._outputs: List[Any] = []
        self._outputs_on_tape: List[bool] = []
        self._uses_value = True

    def start(self) -> None:
        from tensorflow.python.framework.ops import EagerTensor

        tf = frameworks.tensorflow()
        self.callback(current.reset, current.set(self))
        self.enter_context(tf.variable_creator_scope(self._create))
        self.enter_context(intercept_shared(tf.GradientTape, "__init__", self._open_tape))
        self.enter_context(intercept_shared(tf.GradientTape, "gradient", self._gradient))
        self.enter_context(intercept_shared(tf, "stop_gradient", self._noting(self._stopped)))
        self.enter_context(intercept_shared(EagerTensor, "numpy", self._noting(self._read)))

    def follow(self, model: Any) -> None:
        """See what a `ModelV2` returns, and whether the loss asks for its value."""
        self._uses_value = False
        self.enter_context(intercept(model, "forward", self._forward))
        self.enter_context(intercept(model, "value_function", self._value_function))

    def predict(self, model: Any, inputs: Any, site: Site, call: Callable[[], Any]) -> Any:
        if self.tape is not None and model.trainable_weights:
            self.tape.watch(_floats(inputs))
        outputs = call()
        self._predictions[id(model)] = Prediction(_floats(inputs), _floats(outputs), site)
        return outputs

    def evidence(self, parts: Sequence[Part], saved: Set[int], output_is_the_policy: bool) -> Evidence:
        fixed, held = frozen(parts), ids(part.value for part in parts) | set(self._made_at)
        watched = [v for v in self.tape.watched_variables() if v.dtype.is_floating and id(v) in held]
        ran = [variable for variable in watched if id(variable) not in fixed]
        evidence = Evidence("tf", saved, self._optimized, self._reached - fixed, ids(ran), self._made_at)
        suspects = [variable for variable in ran if id(variable) not in self._reached]
        if not suspects:
            return evidence

        def sources(tensors: Any) -> Set[int]:
            gradients = self.tape.gradient(_floats(tensors), suspects) if _floats(tensors) else ()
            return ids(variable for variable, gradient in zip(suspects, gradients) if gradient is not None)

        evidence.reached |= sources(self._losses)
        kept = sources([self._outputs, *(part.value for part in parts if _is_tensor(part.value))])
        evidence.kept = kept if self._outputs else None
        evidence.cuts = self._cuts(sources, unused_value_head=set() if self._uses_value else kept)
        is_cut = bool(self._outputs) and not any(self._outputs_on_tape) and len(ran) == len(watched)
        evidence.detached_policies = [parts[0].owner] if is_cut and output_is_the_policy else []
        return evidence

    def _cuts(self, sources: Callable[[Any], Set[int]], unused_value_head: Set[int]) -> Dict[int, Problem]:
        """Where several apply to one variable, the later ones tell more."""
        cuts: Dict[int, Problem] = {}
        # In a trace, numpy cannot read a tensor, and says so.
        for call in self._predictions.values() if frameworks.tensorflow().executing_eagerly() else ():
            is_bypassed = self._depends([self._losses, self._outputs[-1:]], call.inputs)
            lost = sources(call.outputs) - (unused_value_head if is_bypassed else set())
            how = f"the result of predict at {call.site} is dropped or goes through numpy"
            cuts.update(dict.fromkeys(lost, cut(how, is_fatal=self._is_wholly_lost(call))))
        for site, tensor in self._read.items():
            lost = sources(tensor) - unused_value_head
            cuts.update(
                dict.fromkeys(lost, cut(f"its output goes through .numpy() at {site}", is_fatal=True))
            )
        for site, tensor in self._stopped.items():
            cuts.update(dict.fromkeys(sources(tensor), cut(f"its gradient is stopped at {site}")))
        return cuts

    def _is_wholly_lost(self, call: Prediction) -> bool:
        return not self._depends([self._losses, self._outputs[-1:]], call.outputs)

    def _depends(self, tensors: Any, on: List[Any]) -> bool:
        return bool(on) and any(gradient is not None for gradient in self.tape.gradient(_floats(tensors), on))

    def _create(self, create: Original, **settings: Any) -> Any:
        variable, site = create(**settings), _passes.site_in_pass()
        if site is not None and site.file:
            self._made.append(variable)
            self._made_at[id(variable)] = site
        return variable

    def _open_tape(self, wrapped: Original, _: None, args: Args, kwargs: Kwargs) -> None:
        if self.tape is None:
            self.tape, kwargs = args[0], {**kwargs, "persistent": True}
        wrapped(*args, **kwargs)

    def _gradient(self, wrapped: Original, _: None, args: Args, kwargs: Kwargs) -> Any:
        gradients = wrapped(*args, **kwargs)
        if args[0] is self.tape and current.get() is self:
            target, variables = (*args[1:], *kwargs.values())[:2]
            flatten = frameworks.tensorflow().nest.flatten
            self._losses += _floats(target)
            self._optimized |= ids(flatten(variables))
            self._reached |= ids(v for v, g in zip(flatten(variables), flatten(gradients)) if g is not None)
        return gradients

    def _noting(self, tensors: Dict[Site, Any]) -> Callable[..., Any]:
        def note(wrapped: Original, _: None, args: Args, kwargs: Kwargs) -> Any:
            site = _passes.direct_caller()
            if site is not None and args:
                tensors[site] = args[0]
            return wrapped(*args, **kwargs)

        return note

    def _forward(self, wrapped: Original, _: Any, args: Args, kwargs: Kwargs) -> Any:
        result = wrapped(*args, **kwargs)
        self._outputs.append(result[0])
        self._outputs_on_tape.append(is_on_tape(result[:1]))
        return result

    def _value_function(self, wrapped: Original, _: Any, args: Args, kwargs: Kwargs) -> Any:
        self._uses_value = True
        return wrapped(*args, **kwargs)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, frameworks.tensorflow().Tensor)
