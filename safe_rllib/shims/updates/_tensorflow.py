"""What the TensorFlow gradient guards share. They decide inside the graph, and report afterwards."""

from typing import Any, Callable, Dict, Iterable, List, Optional, Sequence, Tuple

import tree

from safe_rllib.core.frameworks import tensorflow
from safe_rllib.core.ledger import Ledger
from safe_rllib.shims.updates._diagnosis import Arrays, diagnose

Pair = Tuple[Any, Any]  # A gradient and its variable.
Skip = List[Tuple[str, float]]  # Each variable's name and squared gradient norm, in a skipped update.


def pairs_in(structure: Any) -> List[Pair]:
    """The pairs in RLlib's `grads_and_vars`, which has one more level where there are several losses."""
    leaves = tree.flatten(structure)
    return list(zip(leaves[::2], leaves[1::2]))


class Check:
    """The operations that judge some gradients.

    RLlib's clipping hides a bad gradient, and a user's code may make one. So pass both the raw
    gradients and those about to be applied; a tensor that is among both is measured once.
    """

    def __init__(self, pairs: Iterable[Pair]) -> None:
        tf = tensorflow()
        # One number for each variable, so that distributed Learners have vectors of one length to sum.
        by_variable: Dict[int, Tuple[str, Dict[int, Any]]] = {}
        for gradient, variable in pairs:
            if gradient is not None:
                by_variable.setdefault(id(variable), (variable.name, {}))[1][id(gradient)] = gradient
        self.names = [name for name, _ in by_variable.values()]
        # l2_loss halves the sum of squares, but only after that sum has overflowed.
        squares = [[tf.nn.l2_loss(_dense(g)) for g in own.values()] for _, own in by_variable.values()]
        self.squares = tf.stack([sum(rest, first) for first, *rest in squares])

    def passes(self, optimizers: Sequence[Any], final: Sequence[Pair]) -> Any:
        """Whether to go on. A dynamic loss scale skips its own overflows, and must see them to adapt."""
        tf = tensorflow()
        passes = tf.math.is_finite(tf.reduce_sum(self.squares))
        scales: List[Any] = [getattr(optimizer, "_loss_scale", None) for optimizer in optimizers]
        if scales and all("Dynamic" in type(scale).__name__ for scale in scales):
            finite = [tf.reduce_all(tf.math.is_finite(_dense(g))) for g, _ in final if g is not None]
            passes |= ~tf.reduce_all(finite) & (tf.reduce_min([scale() for scale in scales]) > 1)
        return passes


def _dense(gradient: Any) -> Any:
    tf = tensorflow()
    values = gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient
    return values if values.dtype == tf.float32 else tf.cast(values, tf.float32)


def run_if(passes: Any, apply: Callable[[], Any], check: Check, on_skip: Callable[[Skip], None]) -> None:
    """Call `apply`, or else `on_skip`, each time that this code runs, whether eagerly or traced."""
    tf, names = tensorflow(), check.names

    def applied() -> bool:
        apply()
        return True

    def skipped() -> bool:
        tf.numpy_function(lambda squares: on_skip(list(zip(names, squares.tolist()))), [check.squares], [])
        return False

    tf.cond(passes, applied, skipped)


def record(
    ledger: Ledger, policy_id: str, skip: Optional[Skip], batch: Any, weights: Callable[[], Arrays]
) -> None:
    if skip is None:
        ledger.applied(policy_id)
    else:
        ledger.skipped(policy_id, lambda: diagnose(skip, batch, weights()))


def by_name(variables: Iterable[Any]) -> Arrays:
    return {variable.name: variable for variable in variables}


def moving_statistics(variables: Iterable[Any]) -> List[Any]:
    """Batch norm's running statistics, which one NaN row ruins in the forward pass."""
    return [variable for variable in variables if not variable.trainable and "moving_" in variable.name]
