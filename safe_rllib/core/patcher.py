"""The only code that changes RLlib's functions and objects.

Ray captures an actor class's methods before it unpickles the constructor's arguments, and RLlib
binds many functions with `from x import f`. Replacing an attribute reaches neither. So `patch`
keeps the function object and swaps its code for a trampoline into the wrapper. Wrappers have wrapt's
signature, so the same one can also be attached to a single object.
"""

import contextlib
import contextvars
import inspect
import itertools
import sys
import threading
import types
from typing import Any, Callable, Dict, Iterator, Tuple

import wrapt

Args = Tuple[Any, ...]
Kwargs = Dict[str, Any]
Original = Callable[..., Any]
Wrapper = Callable[[Original, Any, Args, Kwargs], Any]
Undo = Callable[[], None]

# TensorFlow's AutoGraph leaves a function with this mark alone. A trampoline has no source to convert.
_NO_AUTOGRAPH = "autograph_info__"

# It must be a real file. For any other, `inspect.stack()` searches every module, and RLlib calls that often.
TRAMPOLINE_FILE = __file__

_hook_numbers = itertools.count()
_shared_lock = threading.RLock()

# A function accepts new code only with as many free variables as the old: hence the unreachable line.
_TRAMPOLINE_LINE = sys._getframe().f_lineno
_TRAMPOLINE = """
def enclosure({cells}):
    def {name}{signature}:
        return {call}
        [{cells}]
    return {name}
"""


def patch(function: types.FunctionType, wrapper: Wrapper, *, is_method: bool, unless: str = "") -> Undo:
    """Send every call of `function` through `wrapper`, whoever holds a reference to it.

    The wrapper finds each named parameter in `kwargs`, however the caller passed it, unless the
    function takes `*args`. Several patches on one function must be undone in reverse order.
    `unless` is an expression in the parameters, which must be plain ones. Where it is true, the call
    goes straight to the original.
    """
    code, original = function.__code__, _bare_copy(function)
    number = next(_hook_numbers)
    hooks = {f"_safe_rllib_wrapper_{number}": wrapper, f"_safe_rllib_original_{number}": original}
    trampoline = _trampoline(original, *hooks, is_method=is_method, unless=unless)
    original.__defaults__, original.__kwdefaults__ = function.__defaults__, function.__kwdefaults__

    function.__globals__.update(hooks)
    function.__code__ = trampoline
    vars(function)[_NO_AUTOGRAPH] = None

    def undo() -> None:
        function.__code__ = code
        vars(function).pop(_NO_AUTOGRAPH, None)
        for name in hooks:
            del function.__globals__[name]

    return undo


def replace(owner: Any, name: str, value: Any) -> Undo:
    """Set an attribute of a class or a module, which need not have one of that name."""
    had_one, previous = name in vars(owner), vars(owner).get(name)
    setattr(owner, name, value)
    return lambda: setattr(owner, name, previous) if had_one else delattr(owner, name)


def wrap(owner: type, name: str, wrapper: Wrapper, absent: Any) -> Undo:
    """Wrap a method from outside, so that it can be given arguments that it lacks. Not for actor classes."""
    return replace(owner, name, wrapt.FunctionWrapper(vars(owner).get(name, absent), wrapper))


def attach(owner: Any, name: str, wrapper: Wrapper) -> Undo:
    """Send calls of one object's method through `wrapper`, whichever class defines the method."""
    attributes = vars(owner)
    shadowed = attributes.get(name)
    attributes[name] = wrapt.FunctionWrapper(getattr(owner, name), wrapper)

    def undo() -> None:
        if shadowed is None:
            del attributes[name]
        else:
            attributes[name] = shadowed

    return undo


@contextlib.contextmanager
def intercept(owner: Any, name: str, wrapper: Wrapper) -> Iterator[None]:
    """`attach` for the length of a `with` block."""
    undo = attach(owner, name, wrapper)
    try:
        yield
    finally:
        undo()


@contextlib.contextmanager
def intercept_shared(owner: Any, name: str, wrapper: Wrapper) -> Iterator[None]:
    """`intercept` for a class or a module, and only in this thread. A method's instance comes in `args`."""
    thread = threading.get_ident()

    def replacement(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return original(*args, **kwargs)
        return wrapper(original, None, args, kwargs)

    vars(replacement)[_NO_AUTOGRAPH] = None
    with _shared_lock:
        original = getattr(owner, name)
        undo = replace(owner, name, replacement)
        try:
            yield
        finally:
            undo()


class View:
    """Stands in for `target` in one call, with some attributes replaced. Other threads see no change."""

    def __init__(self, target: Any, **replaced: Any) -> None:
        # The copy only saves the slow way through `__getattr__`.
        self.__dict__ = {**getattr(target, "__dict__", {}), **replaced, "_viewed": target}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._viewed, name)


def call(wrapped: Original, _: Any, args: Args, kwargs: Kwargs) -> Any:
    """The wrapper that changes nothing."""
    return wrapped(*args, **kwargs)


def outermost_only(wrapper: Wrapper) -> Wrapper:
    """For a wrapper of several functions that call each other, which must act only once."""
    is_active = contextvars.ContextVar("is_active", default=False)

    def outermost(wrapped: Original, instance: Any, args: Args, kwargs: Kwargs) -> Any:
        if is_active.get():
            return wrapped(*args, **kwargs)
        token = is_active.set(True)
        try:
            return wrapper(wrapped, instance, args, kwargs)
        finally:
            is_active.reset(token)

    return outermost


def first_argument(args: Args, kwargs: Kwargs) -> Any:
    """The first argument of a call, for methods whose parameter names vary."""
    return args[0] if args else next(iter(kwargs.values()))


def _bare_copy(function: types.FunctionType) -> types.FunctionType:
    """The same code, without the defaults, annotations and `__signature__` that hide its parameters."""
    return types.FunctionType(function.__code__, function.__globals__, closure=function.__closure__)


def _trampoline(
    function: types.FunctionType, wrapper: str, original: str, *, is_method: bool, unless: str
) -> types.CodeType:
    """Code with the parameters and free variables of `function`, which calls the global `wrapper`."""
    signature = inspect.signature(function)
    parameters = list(signature.parameters.values())
    instance = parameters.pop(0).name if is_method else "None"
    wrapped = f"{original}.__get__({instance})" if is_method else original

    by_position = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters)
    args, kwargs = "", ""
    for p in parameters:
        if p.kind is p.VAR_KEYWORD:
            kwargs += f"{p}, "
        elif p.kind is p.KEYWORD_ONLY or (p.kind is p.POSITIONAL_OR_KEYWORD and not by_position):
            kwargs += f"{p.name!r}: {p.name}, "
        else:
            args += f"{p}, "
    call = f"{wrapper}({wrapped}, {instance}, ({args}), {{{kwargs}}})"
    if unless:
        call = f"{original}({', '.join(signature.parameters)}) if {unless} else {call}"
    if inspect.isgeneratorfunction(function):  # Python 3.13 deprecates giving it code of another kind.
        call = f"(yield from ({call}))"
    source = _TRAMPOLINE.format(
        cells=", ".join(function.__code__.co_freevars), name=function.__name__, signature=signature, call=call
    )
    namespace: Dict[str, Any] = {}
    exec(compile("\n" * _TRAMPOLINE_LINE + source, TRAMPOLINE_FILE, "exec"), namespace)
    trampoline: types.FunctionType = namespace["enclosure"](*function.__code__.co_freevars)
    return trampoline.__code__
