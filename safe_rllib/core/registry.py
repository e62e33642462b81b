"""Applies the shims that this Ray needs, each whole or not at all, and takes them off again."""

import contextlib
import logging
import threading
from typing import Any, Dict, NamedTuple, Sequence, Set

from safe_rllib.core import frameworks, releases
from safe_rllib.core.errors import InstallError
from safe_rllib.core.ledger import options_of
from safe_rllib.core.options import Options
from safe_rllib.core.patcher import Args, Kwargs, Original, Wrapper, patch
from safe_rllib.core.shim import Shim

logger = logging.getLogger("safe_rllib")

APPLIED, NOT_NEEDED, DISABLED, FAILED = "applied", "not needed", "disabled", "failed"


class Status(NamedTuple):
    state: str
    reason: str


class Registry:
    def __init__(self, shims: Sequence[Shim]) -> None:
        self._shims = shims
        self._lock = threading.RLock()
        self._patches = contextlib.ExitStack()
        self._statuses: Dict[str, Status] = {}
        self._ever_disabled: Set[str] = set()
        self.optional_names = [shim.name for shim in shims if not shim.required]

    def install(self, options: Options) -> None:
        """Apply what `options` asks for and is not yet in place. If that raises, nothing has changed."""
        if releases.installed() < releases.OLDEST:
            raise InstallError(f"safe_rllib needs Ray 2.0 or newer, not {_ray()}.")
        self._ever_disabled.update(options.disable)
        with self._lock, contextlib.ExitStack() as patches:
            statuses = {
                shim.name: self._apply(shim, patches)
                for shim in self._shims
                if shim.name not in self._statuses and shim.name not in options.disable
            }
            self._patches.push(patches.pop_all())
            self._statuses.update(statuses)
        failures = [
            f"{name} ({status.reason})" for name, status in statuses.items() if status.state == FAILED
        ]
        if failures:
            logger.warning(
                "%s is newer than any release that safe_rllib was tested on, and these shims are off: %s. "
                "Upgrade safe_rllib to get them back.",
                _ray(),
                "; ".join(failures),
            )

    def uninstall(self) -> None:
        with self._lock:
            self._patches.close()
            self._statuses.clear()

    def status(self) -> Dict[str, Status]:
        if not self._statuses:
            return {shim.name: Status(DISABLED, "safe_config() has not been called") for shim in self._shims}
        disabled = Status(DISABLED, "named in the option `disable`")
        in_place = {name: s for name, s in self._statuses.items() if name not in options_of(None).disable}
        return {shim.name: in_place.get(shim.name, disabled) for shim in self._shims}

    def _apply(self, shim: Shim, patches: contextlib.ExitStack) -> Status:
        in_release = [target for target in shim.targets if target.is_in(releases.installed())]
        if not in_release and not shim.additions:
            return Status(NOT_NEEDED, f"{_ray()} does not have the code that it guards")
        targets = [target for target in in_release if frameworks.is_loaded(target.needs)]
        if in_release and not targets:
            return Status(NOT_NEEDED, f"RLlib is running without {in_release[0].needs}")
        try:
            functions = [target.find() for target in targets]
        except LookupError as error:
            if releases.installed() > releases.NEWEST_TESTED and not shim.required:
                return Status(FAILED, str(error))
            way_out = "" if shim.required else f" To run without it, pass disable=[{shim.name!r}]."
            raise InstallError(
                f"The shim {shim.name!r} cannot be applied to {_ray()}: {error}. "
                f"RLlib may have been modified, or be too new for this safe_rllib.{way_out}"
            ) from error
        for target, function in zip(targets, functions):
            wrapper = target.wrapper if shim.required else self._unless_disabled(shim.name, target.wrapper)
            is_method = function.__code__.co_varnames[:1] in (("self",), ("cls",)) and target.is_method
            patches.callback(patch(function, wrapper, is_method=is_method, unless=target.unless))
        if shim.additions:
            shim.additions(patches)
        if shim.corrects:
            logger.info("The correction %r may make results differ from stock: %s", shim.name, shim.summary)
        return Status(APPLIED, shim.summary)

    def _unless_disabled(self, name: str, wrapper: Wrapper) -> Wrapper:
        """Patches are process-wide, but each algorithm has its own options."""

        def switch(wrapped: Original, instance: Any, args: Args, kwargs: Kwargs) -> Any:
            if name in self._ever_disabled:
                config = kwargs.get("config") or kwargs.get("policy_config")
                if name in options_of(instance, config).disable:
                    return wrapped(*args, **kwargs)
            return wrapper(wrapped, instance, args, kwargs)

        return switch


def _ray() -> str:
    return f"Ray {releases.spell(releases.installed())}"
