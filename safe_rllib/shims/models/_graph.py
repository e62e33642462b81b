"""Reads from a policy's static graph which variables its update uses and trains."""

from typing import Any, Iterable, List, Sequence, Set

import tree

from safe_rllib.core import frameworks
from safe_rllib.shims.models import _parts, _passes, _tape
from safe_rllib.shims.models._findings import Evidence, cut, ids
from safe_rllib.shims.models._parts import Part

_SHAPE_ONLY = {"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"}


def evidence(policy: Any, parts: Sequence[Part], saved: Set[int], output_is_the_policy: bool) -> Evidence:
    keys, fixed = frameworks.tensorflow().compat.v1.GraphKeys, _tape.frozen(parts)
    trainable = policy.get_session().graph.get_collection(keys.TRAINABLE_VARIABLES)
    variables = [variable for variable in trainable if variable.dtype.is_floating]

    def among(operations: Set[Any]) -> Set[int]:
        return ids(variable for variable in variables if variable.op in operations)

    ran, reached = among(upstream(policy._losses, False)), among(upstream(policy._losses, True))
    logits = [] if policy._dist_inputs is None else [policy._dist_inputs]
    acting = among(upstream(logits, True))  # A layer that each call makes anew is another one here.
    held = ids(part.value for part in parts)
    optimized = ids(tree.flatten(policy._grads_and_vars)[1::2]) & held
    found = Evidence("tf", saved, optimized, reached - fixed, ran - fixed)
    strays = (reached | acting) - held - ids(_targets(policy))
    for variable in variables:
        if id(variable) in strays:
            site = _passes.site_in_traceback(variable.op.traceback)
            if site is not None:
                found.reached.add(id(variable))
                found.made_at[id(variable)] = site
    found.cuts = dict.fromkeys(ran - reached, cut("its output is stopped on its way to the loss"))
    if output_is_the_policy and logits and not acting and not ran & fixed:
        found.detached_policies = [parts[0].owner]
    return found


def _targets(policy: Any) -> List[Any]:
    target = vars(policy).get("target_model")
    return [part.value for part in _parts.walk({"target": target}, _tape.is_layer)]


def upstream(tensors: Iterable[Any], differentiably: bool) -> Set[Any]:
    """The operations whose values go into `tensors`."""
    pending = [tensor.op for tensor in tensors]
    seen = set(pending)
    while pending:
        operation = pending.pop()
        if operation.type in _SHAPE_ONLY or (differentiably and operation.type in ("StopGradient", "PyFunc")):
            continue
        inputs = [
            t for t in operation.inputs if not (differentiably and (t.dtype.is_integer or t.dtype.is_bool))
        ]
        unseen = {tensor.op for tensor in inputs} - seen
        seen |= unseen
        pending += unseen
    return seen
