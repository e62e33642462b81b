"""Mends, in place, a half-migrated env whose class and signatures give nothing away.

Only a call shows what `reset` and `step` return, and an extra one would change a healthy env. So the first
real call of each is watched. If its result has the right form, the env is left as it was from then on.
"""

import sys
from typing import Any, Optional

from safe_rllib.envs import protocol, spaces

_STEP_FORMS = {
    (False, False): protocol.four_parts,
    (False, True): protocol.five_parts,
    (True, False): protocol.four_parts_by_agent,
    (True, True): protocol.five_parts_by_agent,
}


class _Watched:
    """Stands in an env's own attributes, in front of one of its methods."""

    def __init__(self, env: Any, name: str, is_multi_agent: bool, as_gymnasium: bool) -> None:
        self.env, self.name, self.as_gymnasium = env, name, as_gymnasium
        self.step_form = _STEP_FORMS[is_multi_agent, as_gymnasium]
        self.next_seed: Optional[int] = None
        self.has_mended = False

    def seed(self, seed: Optional[int] = None) -> Any:
        """Ray 2.0 to 2.2 seed an env by this method, which one that takes its seed in `reset` lacks."""
        self.next_seed = seed
        vars(self.env)["reset"] = self
        return type(self.env).seed(self.env, seed)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        env, fits = self.env, False
        vars(env).pop(self.name, None)
        if self.next_seed is not None:
            kwargs, self.next_seed = {"seed": self.next_seed, **kwargs}, None
        try:
            if self.name == "reset" and self.as_gymnasium and not takes_both_keywords(env):
                return self._in_form(protocol.reset(env, *args, **kwargs))
            result = getattr(env, self.name)(*args, **kwargs)
            mended = result if kwargs.get("return_info") else self._in_form(result)
            self.has_mended = self.has_mended or mended is not result
            fits = not self.has_mended
            return mended
        finally:
            if not fits:
                vars(env)[self.name] = self

    def _in_form(self, result: Any) -> Any:
        if self.name == "step":
            return self.step_form(result)
        first = protocol.with_info(result, getattr(self.env, "observation_space", None))
        return first if self.as_gymnasium else first[0]


def takes_both_keywords(env: Any) -> bool:
    return protocol.takes(env, "seed") and protocol.takes(env, "options")


def begin(env: Any, is_multi_agent: bool, as_gymnasium: bool) -> None:
    for name in ("reset", "step"):
        vars(env).setdefault(name, _Watched(env, name, is_multi_agent, as_gymnasium))
    watched = vars(env).get("reset")
    is_seeded_by_reset = not as_gymnasium and protocol.takes(env, "seed") and not protocol.seedable(env)
    if is_seeded_by_reset and isinstance(watched, _Watched) and hasattr(type(env), "seed"):
        vars(env).setdefault("seed", watched.seed)


def mend_inside_wrappers(env: Any, is_multi_agent: bool) -> None:
    """`make` puts wrappers around whatever is registered. From gym 0.26 on, they know only the new API."""
    expects_gymnasium = False
    for layer in protocol.layers(env):
        library = spaces.library_of(type(layer))
        if library not in spaces.LIBRARIES:
            if expects_gymnasium:
                begin(layer, is_multi_agent, as_gymnasium=True)
            return
        version = tuple(map(int, sys.modules[library].__version__.split(".")[:2]))
        expects_gymnasium = version >= (0, 26)
        if library == "gym" and type(layer).__name__ == "PassiveEnvChecker":  # It fails under numpy 2.
            vars(layer).update(checked_reset=True, checked_step=True, checked_render=True)
