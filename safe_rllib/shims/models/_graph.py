"""Reads from a policy's static graph which variables its update uses and trains."""

from typing import Any, Iterable, Sequence, Set

import tree

from safe_rllib.core import frameworks
from safe_rllib.shims.models import _passes, _tape
from safe_rllib.shims.models._findings import Evidence, cut, ids
from safe_rllib.shims.models._parts import Part

_SHAPE_ONLY = {"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"}


def evidence(policy: Any, parts: Sequence[Part], saved: Set[int], output_is_the_policy: bool) -> Evidence:
    keys, fixed = frameworks.tensorflow().compat.v1.GraphKeys, _tape.frozen(parts)
    trainable = policy.get_session().graph.get_collection(keys.TRAINABLE_VARIABLES)
    variables = [variable for variable in trainable if variable.dtype.is_floating]

    def among(operations: Set[Any]) -> Set[int]:
        return ids(variable for variable in variables if variable.op in operations)

    used = upstream(policy._losses, differentiably=False)
    ran, reached = among(used), among(upstream(policy._losses, differentiably=True))
    optimized = ids(tree.flatten(policy._grads_and_vars)[1::2]) & saved
    found = Evidence("tf", saved, optimized, reached - fixed, ran - fixed)
    for variable in variables:
        if id(variable) in reached - ids(part.value for part in parts):
            site = _passes.site_in_pass(_passes.of_summaries(variable.op.traceback))
            found.made_at.update({} if site is None else {id(variable): site})
    if found.ran - reached:
        found.cuts = dict.fromkeys(found.ran - reached, cut("its output is stopped on its way to the loss"))
        logits = [policy._dist_inputs] if output_is_the_policy and policy._dist_inputs is not None else []
        found.output_is_cut = bool(logits) and not among(upstream(logits, True)) and not ran & fixed
    return found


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
