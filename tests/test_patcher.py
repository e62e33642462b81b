import inspect

import pytest

from safe_rllib.core.patcher import View, intercept, patch

pytestmark = pytest.mark.torch_only


def spy(calls):
    def wrapper(wrapped, instance, args, kwargs):
        calls.append((instance, args, kwargs))
        return wrapped(*args, **kwargs)

    return wrapper


class Base:
    def scale(self, value):
        return value * 2


class Child(Base):
    def scale(self, value, offset=1, *, sign=1):
        return sign * super().scale(value) + offset


def test_reaches_references_taken_earlier_and_is_reversible():
    calls, child = [], Child()
    captured, signature, code = child.scale, inspect.signature(Child.scale), Child.scale.__code__
    undo = patch(Child.scale, spy(calls), is_method=True)
    assert captured(3, sign=-1) == -5
    assert calls == [(child, (), {"value": 3, "offset": 1, "sign": -1})]
    assert inspect.signature(Child.scale) == signature
    undo()
    assert (captured(3), len(calls)) == (7, 1)
    assert Child.scale.__code__ is code
    assert not [name for name in globals() if name.startswith("_safe_rllib")]


def test_closure_with_variable_arguments():
    calls, zebra, apple = [], 10, 100

    def total(first, *rest, **named):
        return first + sum(rest) + sum(named.values()) + zebra - apple

    undo = patch(total, spy(calls), is_method=False)
    assert total(1, 2, x=3) == -84
    assert calls == [(None, (1, 2), {"x": 3})]
    undo()


@pytest.mark.filterwarnings("error")
def test_generator_stays_one():
    calls = []

    def count(end):
        yield from range(end)

    undo = patch(count, spy(calls), is_method=False)
    assert inspect.isgeneratorfunction(count)
    assert (list(count(3)), calls) == ([0, 1, 2], [(None, (), {"end": 3})])
    undo()


def test_unless_bypasses_the_wrapper():
    calls = []

    def double(value):
        return 2 * value

    undo = patch(double, spy(calls), is_method=False, unless="value < 0")
    assert (double(-1), double(1), calls) == (-2, 2, [(None, (), {"value": 1})])
    undo()


def test_patches_stack():
    def one():
        return 1

    undos = [
        patch(one, lambda wrapped, *_: wrapped() + 1, is_method=False),
        patch(one, lambda wrapped, *_: wrapped() * 10, is_method=False),
    ]
    assert one() == 20
    undos.pop()()
    assert one() == 2
    undos.pop()()
    assert one() == 1


def test_intercept_touches_one_object_and_restores_what_it_shadowed():
    child, other = Child(), Child()
    child.own = lambda: 1
    with pytest.raises(KeyError), intercept(child, "scale", lambda *_: 0), intercept(
        child, "own", lambda *_: 0
    ):
        assert (child.scale(1), child.own(), other.scale(1)) == (0, 0, 3)
        raise KeyError
    assert (child.scale(1), child.own(), list(vars(child))) == (3, 1, ["own"])


def test_view_replaces_only_what_it_names():
    view = View(3 + 4j, real=0)
    assert (view.real, view.imag) == (0, 4)


def test_inspecting_the_stack_finds_a_trampolines_file():
    """For a frame with no file, `inspect` searches every module. RLlib's connectors inspect the stack."""

    def function():
        return inspect.stack()

    undo = patch(function, lambda wrapped, *_: wrapped(), is_method=False)
    frames = function()
    undo()
    assert frames[2].function == "function"
    assert "return {call}" in frames[2].code_context[0]
