"""The functions that switch the guards on and off."""

from typing import Any, Dict, Optional, Sequence, TypeVar, overload

from safe_rllib.core import carrier, options
from safe_rllib.core.registry import Registry, Status
from safe_rllib.shims import SHIMS

Config = TypeVar("Config")

_registry = Registry(SHIMS)


@overload
def safe_config(
    config: None = None,
    *,
    disable: Sequence[str] = ...,
    strict: bool = ...,
    patience: int = ...,
    on_divergence: str = ...,
) -> None: ...


@overload
def safe_config(
    config: Config,
    *,
    disable: Sequence[str] = ...,
    strict: bool = ...,
    patience: int = ...,
    on_divergence: str = ...,
) -> Config: ...


def safe_config(config: Optional[Config] = None, **chosen: Any) -> Optional[Config]:
    """Guard every algorithm built from now on, in every process that it uses.

    The patches are process-wide. Options belong to `config`, or without one become the defaults.
    A later call changes only the options that it names.

    Args:
        config: An `AlgorithmConfig` or a config dict. It is changed in place and returned.
        disable: Names of shims to leave off; `status()` lists them.
        strict: Raise at the first fault that would otherwise be contained.
        patience: How many iterations in a row may lose most of their updates before the run stops.
        on_divergence: "raise", or "rewind" to go back to earlier weights with a lower learning rate.

    Raises:
        SafeRLlibError: An option is invalid, or this Ray lacks something that a shim needs.
    """
    chosen = options.validate(chosen, _registry.optional_names)
    if config is None:
        _registry.install(options.resolve(chosen))
        options.defaults.update(chosen)
    else:
        carrier.check_is_config(config)
        chosen = {**carrier.read(config), **chosen}
        _registry.install(options.resolve(chosen))
        carrier.write(config, chosen)
    return config


def status() -> Dict[str, Status]:
    """Each shim's state in this process, by name: applied, not needed, disabled or failed, and why."""
    return _registry.status()


def uninstall() -> None:
    """Restore RLlib in this process and forget the default options."""
    _registry.uninstall()
    options.defaults.clear()


# Checkpoints and Tune experiments refer to the next two by name: they can never move or be renamed.


def receive(text: str) -> carrier.Carrier:
    """Install the shims in the process that unpickles a config."""
    _registry.install(options.resolve(carrier.decode(text)))
    return carrier.Carrier(text)


def inherit(text: str) -> None:
    """Take over another process's default options, where this one has not chosen its own."""
    options.defaults.update({**carrier.decode(text), **options.defaults})
    _registry.install(options.resolve({}))
