"""How the options travel inside a config, and install the shims wherever that config is unpickled.

The carrier is a JSON string in `extra_python_environs_for_worker`, the one free-form setting that
every Ray release has. Its pickle names only the standard library, so a checkpoint that holds one
loads without this package, as a plain string.
"""

import json
import pickle
import pydoc
from typing import Any, Callable, Dict, Mapping, MutableMapping, Tuple

from safe_rllib.core.errors import OptionError

SETTING = "extra_python_environs_for_worker"
VARIABLE = "SAFE_RLLIB_OPTIONS"


class CallOnLoad:
    """Unpickles as `function(*args)`."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self.function, self.args = function, args

    def __reduce__(self) -> Tuple[Any, ...]:
        return self.function, self.args

    def __deepcopy__(self, memo: Any) -> "CallOnLoad":
        return self

    def __call__(self, *args: Any) -> Any:
        """Call what it unpickles as. Pickle requires this of one that stands as another's `function`."""
        return pickle.loads(pickle.dumps(self))(*args)


def entry_point(name: str) -> CallOnLoad:
    """Unpickles as `safe_rllib.api.<name>` where the package is installed, and as `str` elsewhere."""
    return CallOnLoad(getattr, CallOnLoad(pydoc.locate, "safe_rllib.api"), name, str)


class Carrier(str):
    """The chosen options as JSON. Unpickling one installs the shims."""

    def __reduce_ex__(self, protocol: Any) -> Tuple[Any, ...]:
        return entry_point("receive"), (str(self),)

    def __copy__(self) -> "Carrier":
        return self

    def __deepcopy__(self, memo: Any) -> "Carrier":
        return self


def encode(chosen: Mapping[str, Any]) -> str:
    return json.dumps(chosen, sort_keys=True)


def decode(text: str) -> Dict[str, Any]:
    return dict(json.loads(text))


def check_is_config(config: object) -> None:
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

    if not isinstance(config, (AlgorithmConfig, dict)):
        raise OptionError(
            f"safe_config() takes an AlgorithmConfig or a config dict, not {config!r}. "
            "Call it before you build the algorithm."
        )


def is_in(config: Any) -> bool:
    return VARIABLE in _variables(config)


def read(config: Any) -> Dict[str, Any]:
    """The options chosen for `config`. Tune's JSON files flatten a carrier, so any string will do."""
    text = _variables(config).get(VARIABLE)
    return {} if text is None else decode(text)


def write(config: Any, chosen: Mapping[str, Any]) -> None:
    import yaml

    for dumper in (yaml.Dumper, yaml.SafeDumper):  # Tune and RLlib print configs as YAML.
        dumper.add_representer(Carrier, lambda dumper, text: dumper.represent_str(str(text)))
    # A new dict, since shallow copies of a config share the old one.
    _settings(config)[SETTING] = {**_variables(config), VARIABLE: Carrier(encode(chosen))}


def _settings(config: Any) -> MutableMapping[str, Any]:
    return config if isinstance(config, dict) else getattr(config, "__dict__", {})


def _variables(config: Any) -> Mapping[str, Any]:
    return _settings(config).get(SETTING) or {}
