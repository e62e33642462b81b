"""Decides, from what one update showed, which parts of a model are never trained, and tells the user."""

from dataclasses import dataclass, field
from typing import Any, Collection, Dict, List, NamedTuple, Optional, Sequence, Set

from safe_rllib.core import releases
from safe_rllib.core.errors import ModelError
from safe_rllib.core.ledger import ledger_of
from safe_rllib.shims.models._parts import Part
from safe_rllib.shims.models._passes import Site

_MOST_NAMES = 6
_VALUE_HEADS = ("value", "vf", "critic")

_HOW_TO_HOLD = {
    "torch": "make it an nn.Module or nn.Parameter attribute of the model, or hold it in an nn.ModuleList.",
    "tf": "make it an attribute of the model, or hold it in a tf.Module. Variables of one attribute need "
    "distinct names.",
}
_HOW_TO_FREEZE = {"torch": "call requires_grad_(False) on it", "tf": "set its trainable to False"}


class Problem(NamedTuple):
    text: str  # It follows the name of the part.
    is_fatal: bool


@dataclass
class Evidence:
    """Sets of weights, by `id`. Frozen weights are in none of them."""

    framework: str
    saved: Set[int]  # RLlib saves them and sends them to the workers.
    optimized: Set[int]
    reached: Set[int]  # The loss has a gradient for them.
    ran: Set[int]
    made_at: Dict[int, Site] = field(default_factory=dict)  # Those that a pass has made.
    cuts: Dict[int, Problem] = field(default_factory=dict)  # What was seen to come between them and the loss.
    kept: Optional[Set[int]] = None  # They feed a tensor that the model returns or stores. `None`: not known.
    # The policies whose action distribution gets inputs that have no gradient at all.
    detached_policies: Collection[str] = ()


def made_in_pass(site: Site) -> Problem:
    return Problem(
        f"is made during the forward or loss pass, at {site}, so it is never trained or saved.\n"
        "Next step: make it once, in the model's __init__, and keep it in an attribute.",
        is_fatal=True,
    )


def cut(how: str, is_fatal: bool = False) -> Problem:
    return Problem(f"gets no gradient, because {how}, so it is never trained.", is_fatal)


def find(parts: Sequence[Part], evidence: Evidence) -> Dict[Problem, List[Optional[Part]]]:
    """Each problem, with the parts that have it. A weight that the model does not hold has no part."""
    by_id = {id(part.value): part for part in parts}
    live = {_attribute(by_id[weight]) for weight in evidence.reached if weight in by_id}
    saved = {_attribute(by_id[weight]) for weight in evidence.saved if weight in by_id}
    found: Dict[Problem, List[Optional[Part]]] = {}
    held = [weight for weight in by_id if weight in evidence.reached or weight in evidence.ran]
    for weight in (*held, *(evidence.reached - set(by_id))):
        part = by_id.get(weight)
        if part and part.is_rllibs and weight not in evidence.saved and _attribute(part) in saved:
            continue  # RLlib's own tf2 attention has variables of one name, of which it finds only the last.
        if weight in evidence.reached:
            problem = _problem_with_gradient(weight, part, evidence)
        else:
            problem = _problem_without(weight, by_id[weight], _attribute(by_id[weight]) in live, evidence)
        if problem is not None:
            found.setdefault(problem, []).append(part)
    return found


def _problem_with_gradient(weight: int, part: Optional[Part], evidence: Evidence) -> Optional[Problem]:
    is_optimized, is_target = weight in evidence.optimized, part is not None and _is_named(part, "target")
    if weight in evidence.made_at and not is_optimized and not is_target:
        return made_in_pass(evidence.made_at[weight])
    if part is None:
        return None
    if weight not in evidence.saved:
        lost = "saved or sent to the workers" if is_optimized else "trained, saved or sent to the workers"
        return Problem(
            f"is in use, but is held where RLlib does not find it, so it is never {lost}.\n"
            f"Next step: {_HOW_TO_HOLD[evidence.framework]}",
            # A torch user who steps the part has taken charge of it. A static graph steps whatever it finds.
            is_fatal=not (is_optimized and evidence.framework == "torch") and not is_target,
        )
    if not is_optimized and not is_target:
        return Problem("gets a gradient but is in no optimizer, so it is never trained.", is_fatal=False)
    return None


def _problem_without(weight: int, part: Part, has_live_kin: bool, evidence: Evidence) -> Optional[Problem]:
    """Most such weights are in a head that this algorithm has no use for. That is no problem."""
    if weight not in evidence.saved or _is_named(part, "target"):
        return None
    problem = evidence.cuts.get(weight)
    if part.owner in evidence.detached_policies:
        return (problem or cut("the model's output is detached from it"))._replace(is_fatal=True)
    has_vanished = evidence.kept is not None and weight not in evidence.kept and not has_live_kin
    if problem is None and has_vanished and not _is_named(part, *_VALUE_HEADS):
        return cut("its output is dropped or leaves the graph, as it does through numpy")
    return problem


def _attribute(part: Part) -> Any:
    return part.owner, part.path[:1]


def _is_named(part: Part, *words: str) -> bool:
    return any(word in part.name.lower() for word in words)


def report(trainer: Any, policy_id: str, parts: Sequence[Part], evidence: Evidence) -> None:
    """Stop the run at a fatal problem, and otherwise warn once of each."""
    fatal = []
    for problem, affected in find(parts, evidence).items():
        names = list(dict.fromkeys(part.name for part in affected if part))
        subject = (
            ", ".join(names[:_MOST_NAMES]) + ", ..." * (len(names) > _MOST_NAMES) or "a layer or variable"
        )
        owner = next((part.owner for part in affected if part), policy_id)
        story = (
            f"{subject} {problem.text} If it is meant to stay fixed, {_HOW_TO_FREEZE[evidence.framework]}."
        )
        if problem.is_fatal:
            fatal.append(f"In the model of policy {owner!r}, {story}")
        else:
            ledger_of(trainer).remark(story, f"In the model of policy {owner!r}, {story}")
    if fatal:
        ledger_of(trainer).fail(ModelError("\n\n".join(fatal)))


def other_models(policy: Any) -> List[Any]:
    """The models of the algorithm's other policies, which may share layers with this one."""
    algorithm = ledger_of(policy).algorithm()
    workers = [] if algorithm is None else releases.local_workers(algorithm)[:1]
    others = [other for worker in workers for other in releases.loaded_policies(worker).values()]
    return [other.model for other in others if other is not policy and getattr(other, "model", None)]


def output_is_the_policy(model: Any) -> bool:
    """DQN and SAC put heads of their own on a model's output, and those learn even if it is fixed."""
    return not any(hasattr(model, name) for name in ("get_q_value_distributions", "get_q_values"))


def ids(weights: Any) -> Set[int]:
    return set(map(id, weights))
