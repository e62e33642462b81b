"""The options of `safe_config()`."""

import difflib
from typing import Any, Collection, Dict, Mapping, NamedTuple, Sequence

from safe_rllib.core.errors import OptionError


class Options(NamedTuple):
    disable: Sequence[str] = ()
    strict: bool = False
    patience: int = 5
    on_divergence: str = "raise"


# What was chosen with no config. Only choices are stored or sent, so that they can be layered.
defaults: Dict[str, Any] = {}


def resolve(chosen: Mapping[str, Any]) -> Options:
    """The options in force, given those chosen for one config."""
    return Options(**{**defaults, **chosen})


def validate(chosen: Mapping[str, Any], shim_names: Collection[str]) -> Dict[str, Any]:
    """Return `chosen` as JSON can hold it, or raise `OptionError`."""
    for name in chosen:
        _check_known(name, Options._fields, "option")
    disable, strict, patience, on_divergence = Options(**chosen)
    if not isinstance(strict, bool):
        raise OptionError(f"strict must be True or False, not {strict!r}.")
    if isinstance(patience, bool) or not isinstance(patience, int) or patience < 1:
        raise OptionError(f"patience must be a whole number of iterations, 1 or more, not {patience!r}.")
    if not isinstance(disable, (list, tuple, set, frozenset)):
        raise OptionError(f"disable must be a list of shim names, such as ['kl_coeff'], not {disable!r}.")
    _check_known(on_divergence, ("raise", "rewind"), "value of on_divergence")
    for name in disable:
        _check_known(name, shim_names, "shim to disable")
    return {name: sorted(value) if name == "disable" else value for name, value in chosen.items()}


def _check_known(name: object, known: Collection[str], kind: str) -> None:
    if name not in known:
        nearest = difflib.get_close_matches(str(name), known, n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise OptionError(f"Unknown {kind}: {name!r}.{hint} Choose from: {', '.join(known)}.")
