"""The sandbox's shortcuts give the answers of Jinja's own sandbox. These tests fail if a new Jinja differs."""

from collections import OrderedDict, deque
from datetime import datetime

import pytest
from jinja2 import Undefined
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Cycler, Namespace

from gateway.templates import sandbox
from gateway.templates.sandbox import Template


def started_loop(items):
    loop = LoopContext(items, Undefined)
    next(loop)
    return loop


def values():
    """What a template can get hold of. Types come more than once, since a verdict on one is reused for the next."""
    return [
        *({}, {"role": "user", "items": 1, "_private": 2, "__class__": 3, "content": None}, OrderedDict(role=1)),
        *([], [1], (), (1,), set(), {1}, deque(), range(2), "", "{0.real}", 0, 7, True, 1.5, None),
        *(Namespace(role=1, content=True), Namespace(role="{0}".format, content=[].append), Namespace()),
        *(started_loop([1]), started_loop(["a", "b"]), Cycler(1), Cycler("a")),
        *(started_loop, datetime.now().strftime, "".join, (n for n in [1]), int, dict),
    ]


def answer(environment, value, name):
    try:
        found = environment.getattr(value, name)
        if isinstance(found, Undefined):
            found + 1  # Using it raises the error that says whether it was missing or forbidden.
    except Exception as error:
        return type(error), str(error)
    if callable(found):  # Jinja makes a new wrapper at each look-up of `str.format`.
        return type(found), getattr(found, "__qualname__", None)
    return type(found), found


@pytest.mark.parametrize("order", [list, reversed])
def test_every_attribute_is_looked_up_as_jinja_would(order, monkeypatch):
    monkeypatch.setattr(sandbox, "_SAFE_ATTRIBUTES", set())
    ours, jinjas, samples = sandbox._Sandbox(), ImmutableSandboxedEnvironment(), values()
    names = {"role", "content", "_private", "missing", "mro"}.union(*(dir(type(value)) for value in samples))
    for value in [*order(samples)] * 2:  # The second time round, every verdict is a remembered one.
        for name in sorted(names):
            assert answer(ours, value, name) == answer(jinjas, value, name), (value, name)


@pytest.mark.parametrize("method", ["getattr", "is_safe_attribute", "make_globals"])
def test_jinja_still_calls_each_method_that_has_a_shortcut(method, monkeypatch):
    shortcut, calls = vars(sandbox._Sandbox)[method], []

    def counted(*arguments):
        calls.append(arguments)
        return shortcut(*arguments)

    monkeypatch.setattr(sandbox._Sandbox, method, counted)
    template = Template("{{ bos_token }}{{ message.role.upper() }}", {"bos_token": "<s>"})
    assert template.render({"message": {"role": "user"}}, datetime.now()) == "<s>USER"
    assert calls
