"""The moments of an eager policy's Keras optimizers, which RLlib cannot load into a fresh one."""

from typing import Any, Dict, List

from safe_rllib.core import frameworks


def capture(policy: Any) -> Dict[str, Any]:
    """For each optimizer, which of the model's variables it trains, and the values of its own."""
    saved = {}
    for name, optimizer in _optimizers(policy).items():
        indices = {variable._unique_id: index for index, variable in enumerate(_weights(policy))}
        trained = vars(optimizer).get("_slots") or vars(optimizer).get("_index_dict") or ()
        if trained and set(trained) <= set(indices):
            values = [variable.numpy() for variable in frameworks.listed(optimizer.variables)]
            saved[name] = {"trained": [indices[key] for key in trained], "values": values}
    return saved


def apply(policy: Any, saved: Dict[str, Any]) -> None:
    for name, optimizer in _optimizers(policy).items():
        if name in saved:
            weights = _weights(policy)
            build = getattr(optimizer, "_create_all_weights", None) or optimizer.build
            build([weights[index] for index in saved[name]["trained"]])
            for variable, value in zip(frameworks.listed(optimizer.variables), saved[name]["values"]):
                variable.assign(value)


def _weights(policy: Any) -> List[Any]:
    return frameworks.listed(policy.model.trainable_variables)


def _optimizers(policy: Any) -> Dict[str, Any]:
    """SAC keeps its several under names of its own, one of them in a list."""
    if policy.framework != "tf2" or "model" not in vars(policy):
        return {}
    found = {}
    for name, value in vars(policy).items():
        for index, own in (
            enumerate(value if isinstance(value, list) else [value]) if "optimizer" in name else ()
        ):
            if hasattr(own, "_var_key") or hasattr(own, "_create_all_weights"):
                found[f"{name}/{index}"] = own
    return found
