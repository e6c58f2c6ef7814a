"""Each version of Python has other instructions, which must come to the same uses."""

from types import SimpleNamespace

import pytest

from nnf_trainer.guards.python.bytecode import UseKind, summarize
from nnf_trainer.guards.python.expressions import HashableSlice


def summary(body):
    namespace = {}
    exec(f"def function(self, key, other):\n    {body}", namespace)
    return summarize(namespace["function"].__code__)


@pytest.mark.parametrize(
    ("body", "uses"),
    [
        ("return self.a", {()}),
        ("return self.a[key]", {(2,)}),
        ("return self.a[key + 1, self.start:]", {((3, HashableSlice(5, None)),)}),
        ("return self.a[1:]", {(HashableSlice(1, None),)}),
        ("return self.a[key.real]", {(UseKind.READ,)}),
        ("key = other(); return self.a[key]", {(UseKind.READ,)}),
        ("return other() + self.a[self.start]", {(UseKind.READ,)}),
        ("return key in self.a", {(2, UseKind.CONTAIN)}),
        ("found = (key if other else 3) in self.a; other(); other()", {(UseKind.READ,)}),
        ("return len(self.a), self.a.shape[0], 1 if self.a else 0", {(UseKind.MEASURE,)}),
        ("return len(self.a['x'])", {("x", UseKind.MEASURE)}),
        ("return other(len, self.a)", {()}),
        ("x = self.a; return len(x), x.shape", {(UseKind.MEASURE,)}),
        ("x = self.a; return len(x), x", {()}),
        ("x = self.a; y = x; return y[0]", {()}),
        ("return other(*self.a)", {()}),
        ("return other(**self.a)", {()}),
        ("return self.a == key, f'{self.a}'", {(UseKind.COMPARE,)}),
        ("return self.a is None", {(UseKind.IDENTIFY,)}),
        ("return a[other()](key)", {()}),
        ("return other[self.a]", {()}),
        ("return self.a['x'][0][-1]", {("x", 0, -1)}),
        ("return self.a.get('x'), self.a.get('y', 2)", {("x",), ("y",)}),
        ("return self.a.get('x' + key)", {(UseKind.READ,)}),
        ("return self.a[0 if key else 1]", {()}),
        ("return self.a(key)", {(UseKind.CALL,)}),
        ("self.a = key", {(UseKind.STORE,)}),
        ("self.a += key", {(), (UseKind.UPDATE,)}),
        ("self.a['x'] = key", {("x", UseKind.STORE)}),
        ("self.a['x'] += key", {("x", UseKind.UPDATE)}),
        ("self.a['x'].append(key)", {("x", UseKind.APPEND)}),
        ("return self.a.__dict__", {(UseKind.OPEN,)}),
        ("return self.a.__dict__['x']", {()}),
        ("return a['x']", {("x",)}),
    ],
)
def test_how_much_of_a_value_is_used(body, uses):
    variables = {"self": SimpleNamespace(start=5), "key": 2}
    frame = SimpleNamespace(f_locals=variables, f_globals={}, f_builtins={})
    assert {x.within(frame).use for x in summary(body).references if x.name == "a"} == uses


def test_whose_attributes_are_all_read():
    assert summary("return key, self.__dict__").opened_arguments == {"self"}
    assert not summary("return self.__dict__['x'], key in self.__dict__").opened_arguments
    assert summary("self = other; return self.__dict__").opens_anything


def test_an_attribute_of_a_global_names_its_receiver():
    receivers = {reference.name: reference.receiver for reference in summary("a.b.c(self.d)").references}
    assert receivers == {"a": (), "b": ("a",), "c": ("a", "b"), "d": ()}
