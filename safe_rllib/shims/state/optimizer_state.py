"""Loads a torch optimizer's state as it was saved.

Symptom: after a restore, "beta1 as a Tensor is not supported for capturable=False and foreach=True", or a
learning rate that is off in its eighth digit. On Ray 2.4, Adam starts from nothing, with no error.
Cause: RLlib turns torch's hyperparameters into float32 tensors along with the moments. And the
moments share their memory with the given state, which training then changes.
Upstream: https://github.com/ray-project/ray/issues/62173
"""

import copy
from typing import Any, Iterable

import tree

from safe_rllib.core import callers
from safe_rllib.core.patcher import Args, Kwargs, Original, first_argument
from safe_rllib.core.shim import Shim, Target


def plain(value: Any) -> Any:
    """A hyperparameter as Python has it. It is an array if stock RLlib has restored and saved it again."""
    return tree.map_structure(lambda leaf: leaf.item() if getattr(leaf, "shape", None) == () else leaf, value)


def _mend(optimizers: Iterable[Any], saved: Iterable[Any]) -> None:
    is_from_file = callers.is_inside("load_checkpoint", "from_checkpoint", "restore_from_path")
    for optimizer, state in zip(optimizers, saved):
        for group, own in zip(optimizer.param_groups, state["param_groups"]):
            group.update({name: plain(value) for name, value in own.items() if name != "params"})
            for parameter, index in zip(group["params"], plain(own["params"])):
                if index in optimizer.state:  # torch did not recognise the index, which was a tensor too.
                    optimizer.state[parameter] = optimizer.state.pop(index)
        if not is_from_file:  # The moments share their memory with the caller's state.
            optimizer.state.update({key: copy.deepcopy(moments) for key, moments in optimizer.state.items()})


def _set_torch_policy(wrapped: Original, policy: Any, args: Args, kwargs: Kwargs) -> None:
    wrapped(*args, **kwargs)
    _mend(vars(policy).get("_optimizers") or (), kwargs["state"].get("_optimizer_variables") or ())


def _set_torch_learner(wrapped: Original, learner: Any, args: Args, kwargs: Kwargs) -> None:
    wrapped(*args, **kwargs)
    for name, state in first_argument(args, kwargs).items():
        if name in learner._named_optimizers:
            _mend([learner._named_optimizers[name]], [state if "param_groups" in state else state["state"]])


_POLICY = "ray.rllib.policy"
_LEARNER = "ray.rllib.core.learner.torch.torch_learner:TorchLearner"

SHIM = Shim(
    name="optimizer_state",
    summary="Restores a torch optimizer's hyperparameters with their types, and its moments as copies.",
    targets=(
        Target(f"{_POLICY}.torch_policy:TorchPolicy.set_state", _set_torch_policy, ("state",), needs="torch"),
        Target(
            f"{_POLICY}.torch_policy_v2:TorchPolicyV2.set_state", _set_torch_policy, ("state",), needs="torch"
        ),
        Target(f"{_LEARNER}.set_optimizer_weights", _set_torch_learner, (), (2, 5), (2, 6), "torch"),
        Target(f"{_LEARNER}.set_optimizer_state", _set_torch_learner, (), (2, 6), (2, 33), "torch"),
        Target(f"{_LEARNER}._set_optimizer_state", _set_torch_learner, since=(2, 33), needs="torch"),
    ),
)
