"""The record that declares a shim."""

import contextlib
import importlib
import inspect
import types
from typing import Any, Callable, NamedTuple, Optional, Tuple

from safe_rllib.core import frameworks, releases
from safe_rllib.core.patcher import Args, Kwargs, Original, Wrapper
from safe_rllib.core.releases import Release


class Target(NamedTuple):
    """One function to wrap, and the Ray releases that have it."""

    path: str  # "module:function" or "module:Class.method". `{keras}` stands for Keras 2's package.
    wrapper: Wrapper
    parameters: Tuple[str, ...] = ()  # Those that the wrapper relies on.
    since: Release = releases.OLDEST
    before: Optional[Release] = None
    needs: Optional[str] = None  # A name that `frameworks.is_loaded` knows.
    unless: str = ""  # For a hot function: an expression in its parameters that makes the wrapper needless.

    def is_in(self, release: Release) -> bool:
        return self.since <= release and (self.before is None or release < self.before)

    @property
    def is_method(self) -> bool:
        return "." in self.path.partition(":")[2] and not self.path.endswith(".__new__")

    def find(self) -> types.FunctionType:
        """Import the function. Raises `LookupError` if it is not there as the wrapper expects it."""
        module, _, names = self.path.partition(":")
        if "{keras}" in module:
            module = module.format(keras=frameworks.keras_2_package())
        try:
            found: Any = importlib.import_module(module)
            for name in names.split("."):
                found = vars(found)[name]
        except (ImportError, KeyError) as error:
            raise LookupError(f"{self.path} was not found ({error!r})") from error
        found = _undecorated(found)
        if not isinstance(found, types.FunctionType):
            raise LookupError(f"{self.path} is not a function")
        code = found.__code__
        missing = set(self.parameters) - set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
        if missing:
            raise LookupError(f"{self.path} has no parameter {', '.join(sorted(missing))}")
        return found


def _undecorated(found: Any) -> Any:
    """The function behind proxies, and behind decorators that take any arguments. They keep calling it."""
    if type(found) is types.FunctionType and found.__code__.co_argcount:
        return found
    inner = (
        found.__func__
        if isinstance(found, (staticmethod, classmethod))
        else getattr(found, "__wrapped__", None)
    )
    if inner is None:  # RLlib's `@Deprecated` has it only in its closure.
        cells = (cell.cell_contents for cell in getattr(found, "__closure__", None) or ())
        inner = next(filter(inspect.isfunction, cells), None)
    return found if inner is None else _undecorated(inner)


def for_algorithms(wrapper: Wrapper) -> Wrapper:
    """For a method that an algorithm inherits, and that other trainables or components have too."""

    def choose(wrapped: Original, instance: Any, args: Args, kwargs: Kwargs) -> Any:
        if releases.is_algorithm(instance):
            return wrapper(wrapped, instance, args, kwargs)
        return wrapped(*args, **kwargs)

    return choose


class Shim(NamedTuple):
    name: str
    summary: str
    targets: Tuple[Target, ...]
    required: bool = False  # The other shims depend on it, so it cannot be disabled.
    corrects: bool = False  # It changes the results of a run that raises no error on stock RLlib.
    additions: Optional[Callable[[contextlib.ExitStack], None]] = None  # Adds names that this Ray lacks.
