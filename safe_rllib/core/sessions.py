"""Runs a static graph without checking the same fetches and feeds anew, which pays for the guards."""

from typing import Any, Callable, Dict, List, Optional, Tuple

import numpy as np
import tree

from safe_rllib.core import frameworks

_MOST_PLANS = 8

Plan = Callable[[List[Any]], List[Any]]  # From the fed values to the fetched ones.


class Runner:
    """`Session.run`. A call like one that TensorFlow has checked goes by a callable, as in Keras."""

    def __init__(self) -> None:
        # The fetches stay with each plan, so that their ids stay theirs.
        self._plans: Dict[Tuple[Any, ...], Tuple[List[Any], Optional[Plan]]] = {}

    def __call__(self, session: Any, fetches: Any, feed_dict: Dict[Any, Any], **options: Any) -> Any:
        leaves = tree.flatten(fetches)
        shapes = [np.shape(value)[1:] for value in feed_dict.values()]
        key = (*map(id, leaves), *map(id, feed_dict), *shapes)
        plan = self._plans[key][1] if key in self._plans and not options else None
        if plan is not None:
            return tree.unflatten_as(fetches, plan(list(feed_dict.values())))
        results = session.run(fetches, feed_dict, **options)
        if key not in self._plans and len(self._plans) < _MOST_PLANS:
            self._plans[key] = leaves, _plan(session, leaves, list(feed_dict))
        return results


def _plan(session: Any, fetches: List[Any], feeds: List[Any]) -> Optional[Plan]:
    """`None` for anything but plain tensors and operations."""
    from tensorflow.core.protobuf.config_pb2 import CallableOptions

    tf = frameworks.tensorflow()
    targets = [fetch for fetch in fetches if isinstance(fetch, tf.Operation)]
    tensors = [fetch for fetch in fetches if not isinstance(fetch, tf.Operation)]
    if not all(isinstance(tensor, tf.Tensor) for tensor in (*tensors, *feeds)):
        return None
    fed, fetched = [feed.name for feed in feeds], sorted({tensor.name for tensor in tensors})
    if set(fed) & set(fetched):
        return None
    run = session._make_callable_from_options(
        CallableOptions(feed=fed, fetch=fetched, target=[target.name for target in targets])
    )
    dtypes = [feed.dtype.as_numpy_dtype for feed in feeds]
    places = [fetched.index(fetch.name) if isinstance(fetch, tf.Tensor) else -1 for fetch in fetches]

    def plan(values: List[Any]) -> List[Any]:
        results = [*run(*map(np.asarray, values, dtypes)), None]
        return [results[place] for place in places]

    return plan
