"""Each version of Python has other instructions, which must come to the same uses."""

from types import SimpleNamespace

import pytest

from nnf_trainer.guards.python.bytecode import Verb, summarize
from nnf_trainer.guards.python.expressions import Span


def summary(body):
    namespace = {}
    exec(f"def function(self, key, other):\n    {body}", namespace)
    return summarize(namespace["function"].__code__)


@pytest.mark.parametrize(
    ("body", "uses"),
    [
        ("return self.a", {()}),
        ("return self.a[key]", {(2,)}),
        ("return self.a[key + 1, self.start:]", {((3, Span(5, None)),)}),
        ("return self.a[1:]", {(Span(1, None),)}),
        ("return self.a[key.real]", {(Verb.READ,)}),
        ("key = other(); return self.a[key]", {(Verb.READ,)}),
        ("return other() + self.a[self.start]", {(Verb.READ,)}),
        ("return key in self.a", {(2, Verb.CONTAIN)}),
        ("found = (key if other else 3) in self.a; other(); other()", {(Verb.READ,)}),
        ("return len(self.a), self.a.shape[0], 1 if self.a else 0", {(Verb.MEASURE,)}),
        ("return len(self.a['x'])", {("x", Verb.MEASURE)}),
        ("return other(len, self.a)", {()}),
        ("x = self.a; return len(x), x.shape", {(Verb.MEASURE,)}),
        ("x = self.a; return len(x), x", {()}),
        ("x = self.a; y = x; return y[0]", {()}),
        ("return other(*self.a)", {()}),
        ("return other(**self.a)", {()}),
        ("return self.a == key, f'{self.a}'", {(Verb.COMPARE,)}),
        ("return self.a is None", {(Verb.IDENTIFY,)}),
        ("return a[other()](key)", {()}),
        ("return other[self.a]", {()}),
        ("return self.a['x'][0][-1]", {("x", 0, -1)}),
        ("return self.a.get('x'), self.a.get('y', 2)", {("x",), ("y",)}),
        ("return self.a.get('x' + key)", {(Verb.READ,)}),
        ("return self.a[0 if key else 1]", {()}),
        ("return self.a(key)", {(Verb.CALL,)}),
        ("self.a = key", {(Verb.STORE,)}),
        ("self.a += key", {(), (Verb.UPDATE,)}),
        ("self.a['x'] = key", {("x", Verb.STORE)}),
        ("self.a['x'] += key", {("x", Verb.UPDATE)}),
        ("self.a['x'].append(key)", {("x", Verb.APPEND)}),
        ("return self.a.__dict__", {(Verb.OPEN,)}),
        ("return self.a.__dict__['x']", {()}),
        ("return a['x']", {("x",)}),
    ],
)
def test_how_much_of_a_value_is_used(body, uses):
    variables = {"self": SimpleNamespace(start=5), "key": 2}
    frame = SimpleNamespace(f_locals=variables, f_globals={}, f_builtins={})
    assert {x.within(frame).use for x in summary(body).mentions if x.name == "a"} == uses


def test_whose_attributes_are_all_read():
    assert summary("return key, self.__dict__").opened_arguments == {"self"}
    assert not summary("return self.__dict__['x'], key in self.__dict__").opened_arguments
    assert summary("self = other; return self.__dict__").opens_anything


def test_an_attribute_of_a_global_names_its_receiver():
    receivers = {mention.name: mention.receiver for mention in summary("a.b.c(self.d)").mentions}
    assert receivers == {"a": (), "b": ("a",), "c": ("a", "b"), "d": ()}
