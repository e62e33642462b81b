"""Puts settings into the spelling of the installed release, by the table of renames."""

import difflib
import functools
import logging
from typing import Any, Collection, Dict, List, Mapping, NamedTuple, Optional, Tuple

from safe_rllib.core import releases
from safe_rllib.core.errors import ConfigError
from safe_rllib.shims.api import _renames
from safe_rllib.shims.api._renames import ANY, GAPS, KEPT, RENAMES, Gap

logger = logging.getLogger("safe_rllib")

STUB = -1  # What RLlib keeps under a name that it has deprecated.
_ALWAYS_TAKEN = ("num_workers", "num_cpus_for_driver")  # Every release knows these as keys of a dict.


class Name(NamedTuple):
    method: str
    keyword: str
    attribute: str


@functools.lru_cache(maxsize=1024)
def say_once(message: str) -> None:
    logger.warning(message)


def this_ray() -> str:
    return f"Ray {releases.spell(releases.installed())}"


def parse(spelling: str) -> Name:
    call, _, attribute = spelling.partition("=")
    method, keyword = call.split(".")
    return Name(own_method(method), keyword, attribute or keyword)


def own_method(method: str) -> str:
    is_either = method in _renames.SAMPLING_METHOD.values()
    return str(releases.current(_renames.SAMPLING_METHOD)) if is_either else method


@functools.lru_cache(maxsize=None)
def names() -> Dict[str, Name]:
    """This release's name for each keyword and attribute that the table knows."""
    own = {}
    for row in reversed(RENAMES):  # Where two rows share a name, the first counts.
        if min(row) <= releases.installed():
            for spelling in map(parse, row.values()):
                own[spelling.keyword] = own[spelling.attribute] = parse(releases.current(row))
    return own


def switches() -> List[Name]:
    return [parse(spelling) for spelling in releases.current(_renames.STACK_SWITCHES)]


def is_switch(keyword: str) -> bool:
    return any(own.endswith(f".{keyword}") for each in _renames.STACK_SWITCHES.values() for own in each)


def switched(given: Mapping[str, Any]) -> Dict[Name, bool]:
    """This release's switches, for those of any release."""
    own = {name.keyword: name for name in switches()}
    foreign = {bool(value) for keyword, value in given.items() if keyword not in own}
    if len(foreign) > 1 or (True in foreign and "enable_rl_module_and_learner" not in own):
        raise ConfigError(
            f"{this_ray()} does not have the API stack that {dict(given)} asks for. Remove that choice, "
            "and the config runs on a stack that it has."
        )
    chosen = {name: value for name in own.values() for value in foreign}
    return {**chosen, **{own[keyword]: value for keyword, value in given.items() if keyword in own}}


def is_kept(keyword: str) -> bool:
    return _is_open(KEPT.get(keyword))


def is_dropped(keyword: str, value: Any) -> bool:
    """Whether this release lacks the setting, and does what `value` means anyway. Raises if it does not."""
    gap = GAPS.get(keyword)
    if gap is None or not _is_open(gap):
        return False
    if gap.harmless != ANY and value not in gap.harmless:
        raise ConfigError(f"{this_ray()} cannot carry out {keyword}={value!r}. {gap.advice}")
    say_once(f"{this_ray()} has no setting `{keyword}`, and needs none for the value {value!r}.")
    return True


def agree(first: Tuple[str, Any], second: Tuple[str, Any]) -> None:
    if first[1] is not second[1] and first[1] != second[1]:
        raise ConfigError(
            "{}={!r} and {}={!r} are one setting under two names. Keep one.".format(*first, *second)
        )


def is_stub(value: Any) -> bool:
    return type(value) is int and value == STUB


def translate(settings: Mapping[str, Any], defaults: Mapping[str, Any]) -> Dict[str, Any]:
    """A config dict under this release's names. `defaults` holds those that the algorithm has."""
    # In a copy of a whole config, a name that has its default value is not a choice.
    is_whole = "extra_python_environs_for_driver" in settings
    translated: Dict[str, Any] = {}
    renamed: Dict[str, str] = {}
    for key, value in settings.items():
        own = own_key(key, defaults)
        if own == key and key not in GAPS and not is_switch(key):
            translated[key] = value
            continue
        default = defaults.get(own if key in _ALWAYS_TAKEN else key, STUB)
        is_untouched = is_stub(value) or (is_whole and _is_same(value, default))
        if own != key and not is_untouched:
            agree((key, value), (renamed.get(own, key), settings[renamed.get(own, key)]))
            renamed[own] = key
        elif is_switch(key) and key not in defaults:
            translated.update({name.attribute: chosen for name, chosen in switched({key: value}).items()})
        elif is_untouched or _is_live(key, defaults) or not is_dropped(key, value):
            translated[key] = value
    for own, key in renamed.items():
        if own in settings and not (is_whole and _is_same(settings[own], defaults.get(own))):
            agree((key, settings[key]), (own, settings[own]))
        translated[own] = settings[key]
        if key not in _ALWAYS_TAKEN:
            say_once(f"{this_ray()} calls `{key}` `{own}`. It has been translated.")
    if isinstance(translated.get("evaluation_config"), dict):
        translated["evaluation_config"] = translate(translated["evaluation_config"], defaults)
    return translated


def own_key(key: str, defaults: Collection[str]) -> str:
    name = names().get(key)
    own = key if name is None else releases.current(_renames.DICT_KEYS).get(name.attribute, name.attribute)
    return own if own in defaults else key


def nearest(name: str, known: Collection[str], cutoff: float = 0.85) -> Optional[str]:
    return next(iter(difflib.get_close_matches(name, [*known, *names()], n=1, cutoff=cutoff)), None)


def _is_live(key: str, defaults: Mapping[str, Any]) -> bool:
    """Whether the algorithm has a setting of its own under a name that others have lost."""
    return key in defaults and not is_stub(defaults[key])


def _is_same(value: Any, default: Any) -> bool:
    return type(value) is type(default) and bool(value == default)


def _is_open(gap: Optional[Gap]) -> bool:
    return gap is not None and gap.since <= releases.installed() < gap.before
