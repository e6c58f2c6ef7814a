"""What each op is: its kind, how many inputs it takes, its attributes, and what passes may assume of it.

What an op does is in one table of rules for each concern, such as `derivatives.RULES`. The sets at the end
are the classes of ops that passes ask about. They apply to a kernel's instructions too.
"""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field


class OpKind(enum.Enum):
    LEAF = enum.auto()  # has no inputs
    MAP = enum.auto()  # pointwise, over inputs of the result's shape
    VIEW = enum.auto()  # its input's elements, in another arrangement that index arithmetic can follow
    REDUCTION = enum.auto()  # keeps the reduced axes, with size one
    MATMUL = enum.auto()
    MOVE = enum.auto()  # takes elements from several inputs, or from positions that are data
    COMPOSITE = enum.auto()  # stays whole through autodiff, and is then expanded into primitives
    TUPLE = enum.auto()  # has several results, and so no type of its own
    GET = enum.auto()  # one result of a tuple


class Domain(enum.Enum):
    """The dtypes that a map is defined on."""

    ANY = enum.auto()
    NUMBERS = enum.auto()  # all but bool
    FLOATS = enum.auto()
    BITS = enum.auto()  # integers and bool


class AttrType(enum.Enum):
    """`verify.py` says which values each type admits."""

    BOOL = enum.auto()
    INT = enum.auto()
    NUMBER = enum.auto()
    TEXT = enum.auto()
    AXIS = enum.auto()  # of the first input, and never negative
    AXES = enum.auto()
    TUPLE = enum.auto()
    TYPES = enum.auto()  # the shape and dtype of each result
    DATA = enum.auto()
    BODY = enum.auto()
    GEOMETRY = enum.auto()
    TARGET = enum.auto()  # the name of a torch op, or a function


@dataclass(frozen=True)
class OpSpec:
    kind: OpKind
    arity: int | range
    attrs: Mapping[str, AttrType] = field(default_factory=dict)
    optional_attrs: Mapping[str, AttrType] = field(default_factory=dict)
    domain: Domain = Domain.ANY
    differentiable: bool = True  # whether it has a derivative rule
    compares: bool = False  # its result is bool, whatever its operands are
    selects: bool = False  # each element of its result is one of its operands', so it never rounds
    slow: bool = False  # it costs more to compute again than to store and load
    repeats: bool = False  # it may read one element of an input many times
    pointwise: bool = False  # a composite that expands into maps alone
    contracts: bool = False  # it sums products over an axis, which may as well run over a loop's steps too
    gradient_needs_no_input: bool = False  # a map whose derivative rule reads at most its result
    provisional: bool = False  # `training_ops.expand` removes it, so no back end needs a rule for it
    library: str | None = None  # the family of library kernels that can run a composite whole

    def takes(self, input_count: int) -> bool:
        return input_count in self.arity if isinstance(self.arity, range) else input_count == self.arity


LEAF, MAP, VIEW, REDUCTION = OpKind.LEAF, OpKind.MAP, OpKind.VIEW, OpKind.REDUCTION
MOVE, COMPOSITE, TUPLE = OpKind.MOVE, OpKind.COMPOSITE, OpKind.TUPLE
NUMBERS, FLOATS, BITS = Domain.NUMBERS, Domain.FLOATS, Domain.BITS
_ANY_NUMBER = range(1 << 62)

_AXIS = {"axis": AttrType.AXIS}
_AXES = {"axes": AttrType.AXES}
_TYPES = {"types": AttrType.TYPES}
_GEOMETRY = {"geometry": AttrType.GEOMETRY}
_ATTENTION = {
    "roles": AttrType.TUPLE,
    "scale": AttrType.NUMBER,
    "causal": AttrType.BOOL,
    "gain": AttrType.NUMBER,
    "fused": AttrType.BOOL,
}
_FACTORS = {"alpha": AttrType.NUMBER, "beta": AttrType.NUMBER}
_CALL = {
    "target": AttrType.TARGET,
    "args": AttrType.TUPLE,
    "kwargs": AttrType.TUPLE,
    "fallible": AttrType.BOOL,
}
_SCAN = {
    "body": AttrType.BODY,
    "carries": AttrType.INT,
    "sequences": AttrType.INT,
    "length": AttrType.INT,
    "reverse": AttrType.BOOL,
}
_SECTIONS = {"sections": AttrType.TUPLE}
_UPDATE = {
    "optimizer": AttrType.TEXT,
    "options": AttrType.TUPLE,
    "state": AttrType.TUPLE,
    "on_cpu": AttrType.BOOL,
}

OPS: Mapping[str, OpSpec] = {
    "input": OpSpec(LEAF, 0, {"name": AttrType.TEXT}),
    "param": OpSpec(LEAF, 0, {"position": AttrType.INT}),  # an argument of a body
    "constant": OpSpec(LEAF, 0, {"data": AttrType.DATA}),
    # A `full` that is `unspecified` stands for elements that nobody reads, so any others will do.
    "full": OpSpec(LEAF, 0, {"value": AttrType.NUMBER}, {"unspecified": AttrType.BOOL}),
    "iota": OpSpec(LEAF, 0),
    # Maps on floats.
    "exp": OpSpec(MAP, 1, domain=FLOATS),
    "expm1": OpSpec(MAP, 1, domain=FLOATS),
    "log": OpSpec(MAP, 1, domain=FLOATS, slow=True),
    "log1p": OpSpec(MAP, 1, domain=FLOATS, slow=True),
    "sqrt": OpSpec(MAP, 1, domain=FLOATS, slow=True),
    "tanh": OpSpec(MAP, 1, domain=FLOATS, gradient_needs_no_input=True),
    "sigmoid": OpSpec(MAP, 1, domain=FLOATS, gradient_needs_no_input=True),
    "erf": OpSpec(MAP, 1, domain=FLOATS),
    "sin": OpSpec(MAP, 1, domain=FLOATS, slow=True),
    "cos": OpSpec(MAP, 1, domain=FLOATS, slow=True),
    "floor": OpSpec(MAP, 1, domain=FLOATS),
    "round": OpSpec(MAP, 1, domain=FLOATS),  # ties go to even
    "pow": OpSpec(MAP, 2, domain=FLOATS, slow=True),
    # Arithmetic.
    "neg": OpSpec(MAP, 1, domain=NUMBERS),
    "abs": OpSpec(MAP, 1, domain=NUMBERS),
    "add": OpSpec(MAP, 2, domain=NUMBERS, gradient_needs_no_input=True),
    "sub": OpSpec(MAP, 2, domain=NUMBERS),
    "mul": OpSpec(MAP, 2, domain=NUMBERS),
    "div": OpSpec(MAP, 2, domain=NUMBERS, slow=True),  # on integers it truncates, and x / 0 is 0
    "rem": OpSpec(MAP, 2, domain=NUMBERS, slow=True),  # has the dividend's sign. On integers x % 0 is 0
    "maximum": OpSpec(MAP, 2, domain=NUMBERS, selects=True),  # propagates NaN
    "minimum": OpSpec(MAP, 2, domain=NUMBERS, selects=True),  # likewise
    # Other maps.
    "lt": OpSpec(MAP, 2, compares=True, differentiable=False),
    "le": OpSpec(MAP, 2, compares=True, differentiable=False),
    "eq": OpSpec(MAP, 2, compares=True, differentiable=False),
    "ne": OpSpec(MAP, 2, compares=True, differentiable=False),
    "and": OpSpec(MAP, 2, domain=BITS, differentiable=False),
    "or": OpSpec(MAP, 2, domain=BITS, differentiable=False),
    "xor": OpSpec(MAP, 2, domain=BITS, differentiable=False),
    "mix": OpSpec(MAP, 1, domain=BITS, differentiable=False, slow=True),  # a bijective hash of an int32
    "where": OpSpec(MAP, 3, selects=True),
    "cast": OpSpec(MAP, 1),
    # Views. The scheduler marks a reshape with `copy` to have it stored: see `recomputation.py`. It may
    # give one more inputs: to wait for, in `blocks.py`, or as the count of a `limit`, in `limits.py`.
    "reshape": OpSpec(VIEW, 1, optional_attrs={"copy": AttrType.TEXT, "limit": AttrType.TUPLE}),
    "permute": OpSpec(VIEW, 1, {"order": AttrType.AXES}),
    "broadcast": OpSpec(VIEW, 1, repeats=True),
    "slice": OpSpec(VIEW, 1, {**_AXIS, "start": AttrType.INT, "step": AttrType.INT}),
    "window": OpSpec(VIEW, 1, {**_AXIS, "stride": AttrType.INT, "dilation": AttrType.INT}, repeats=True),
    # The other primitives on tensors.
    "sum": OpSpec(REDUCTION, 1, _AXES),
    "max": OpSpec(REDUCTION, 1, _AXES, selects=True),
    "min": OpSpec(REDUCTION, 1, _AXES, selects=True),
    # The scheduler marks a matmul with `limit`, and gives it a third input, to skip depths: see `limits.py`.
    "matmul": OpSpec(OpKind.MATMUL, 2, optional_attrs={"limit": AttrType.TUPLE}, contracts=True),
    "concat": OpSpec(MOVE, _ANY_NUMBER[2:], _AXIS),
    "gather": OpSpec(MOVE, 2, _AXIS, repeats=True),
    # The scheduler marks a scatter with `overwrites` to have any one of the values for an element replace it,
    # and with `partial` if no other element is read: see `rows.py`.
    "scatter_add": OpSpec(MOVE, 3, _AXIS, dict.fromkeys(("overwrites", "partial"), AttrType.BOOL)),
    # Composites.
    "stop_gradient": OpSpec(COMPOSITE, 1, pointwise=True, differentiable=False),
    # A cast to half precision that stands for one copy for each reader, as autocast makes them.
    "autocast": OpSpec(COMPOSITE, 1, pointwise=True),
    "relu": OpSpec(COMPOSITE, 1, pointwise=True, gradient_needs_no_input=True),
    "gelu": OpSpec(COMPOSITE, 1, pointwise=True),
    "biased": OpSpec(COMPOSITE, 2, _FACTORS, pointwise=True, gradient_needs_no_input=True, library="product"),
    "softmax": OpSpec(COMPOSITE, 1, _AXIS),
    "log_softmax": OpSpec(COMPOSITE, 1, _AXIS),
    "normalize": OpSpec(COMPOSITE, 1, {**_AXES, "eps": AttrType.NUMBER}),
    # A maximum whose gradient goes to the first of any ties.
    "first_max": OpSpec(COMPOSITE, 1, _AXIS, selects=True),
    # Read these two through `attention.Attention`.
    "attention": OpSpec(COMPOSITE, range(3, 8), _ATTENTION, library="attention"),
    "attention_grad": OpSpec(
        COMPOSITE, range(4, 9), {**_ATTENTION, "of": AttrType.INT}, differentiable=False, library="attention"
    ),
    "conv": OpSpec(COMPOSITE, 2, _GEOMETRY, library="convolution"),
    "conv_input_grad": OpSpec(COMPOSITE, 2, _GEOMETRY, library="convolution"),
    "conv_weight_grad": OpSpec(
        COMPOSITE, 2, _GEOMETRY, differentiable=False, contracts=True, library="convolution"
    ),
    # Ops with several results. Read a scan through `scan.Scan`.
    "call": OpSpec(TUPLE, _ANY_NUMBER, {**_TYPES, **_CALL}, differentiable=False),
    "custom_gradient": OpSpec(TUPLE, _ANY_NUMBER, {**_TYPES, "backward": AttrType.BODY}),
    "scan": OpSpec(TUPLE, _ANY_NUMBER, {**_TYPES, **_SCAN}),
    "get": OpSpec(OpKind.GET, 1, {"position": AttrType.INT}),
    # What a step function records.
    "leaf": OpSpec(LEAF, 0, {"position": AttrType.INT}, provisional=True),
    "gradient": OpSpec(TUPLE, _ANY_NUMBER, {**_TYPES, **_SECTIONS}, differentiable=False, provisional=True),
    "update": OpSpec(TUPLE, _ANY_NUMBER, {**_TYPES, **_UPDATE}, differentiable=False, provisional=True),
}


def ops_where(holds: Callable[[OpSpec], bool]) -> frozenset[str]:
    return frozenset(name for name, spec in OPS.items() if holds(spec))


MAPS = ops_where(lambda op: op.kind is MAP)
VIEWS = ops_where(lambda op: op.kind is VIEW)
REDUCTIONS = ops_where(lambda op: op.kind is REDUCTION)
COMPOSITES = ops_where(lambda op: op.kind is COMPOSITE)
TUPLES = ops_where(lambda op: op.kind is TUPLE)
PROVISIONAL = ops_where(lambda op: op.provisional)
FLOAT_MAPS = ops_where(lambda op: op.domain is FLOATS)
ARITHMETIC = ops_where(lambda op: op.domain is NUMBERS)
BITWISE = ops_where(lambda op: op.domain is BITS)
COMPARISONS = ops_where(lambda op: op.compares)
CONTRACTIONS = ops_where(lambda op: op.contracts)
ATTENTIONS = ops_where(lambda op: op.library == "attention")
CONVOLUTIONS = ops_where(lambda op: op.library == "convolution")
