"""Optimizers and gradient clipping as graph functions, with the arithmetic of `torch.optim`.

Each is pointwise in the gradient, so that it can be the epilogue of the kernel that produces the gradient.
Hyperparameters are float64 inputs. Arithmetic among them stays in float64, as it does in Python.
"""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from . import ops
from .ir import HALVES, Graph, Node, apply, originating
from .rounding import TensorMath, rounded
from .tables import AddedRows

MAX_NORM = "optimizer.max_grad_norm"
NORM = "optimizer.grad_norm"  # state of our own: the last step's norm, before clipping
STATE = "optimizer.state."
COUNTER = "step"
STARTED = "started"  # state of our own: 1 once a momentum buffer has taken its first gradient
# The options that choose among torch's implementations of one algorithm. They differ only in rounding.
IMPLEMENTATIONS = frozenset({"fused", "foreach"})
_CLIPPING_EPSILON = 1e-6  # that of `clip_grad_norm_`
_FEWEST_COUNTS_IN_A_VECTOR = 16  # with fewer, another kernel costs more than computing them one by one
# No two of the kernels that fill and read such a vector are alike. With more, C++ takes seconds over them.
_MOST_COUNTS_IN_A_CPU_VECTOR = 256


def scalar_name(group: int, key: str) -> str:
    """The input that holds a hyperparameter."""
    return f"optimizer.param_groups.{group}.{key}"


def state_name(weight: str, key: str) -> str:
    """The input that holds an entry of a weight's optimizer state."""
    return f"{STATE}{weight}.{key}"


@dataclass(frozen=True)
class WeightGroup:
    """What an update needs to know of a parameter group when it is compiled."""

    rule: "Algorithm"
    weights: tuple[str, ...]
    options: frozenset[str]  # those of the algorithm's options that are true, or not zero
    counter: torch.dtype
    on_cpu: bool = True  # whose kernels round half precision in more places than CUDA's

    def math(self, dtype: torch.dtype) -> TensorMath:
        """How torch computes on this group's weights of `dtype`."""
        return TensorMath(
            dtype,
            fused="fused" in self.options,
            rounds_addends=self.on_cpu,
            rounds_factors=self.on_cpu and "foreach" in self.options,
        )


class StepCounts:
    """The number of this step, from 1, for each weight that a group updates.

    Counts can differ, since a weight that gets no gradient skips the step.
    """

    def __init__(self, weights: Sequence[str], group: WeightGroup) -> None:
        self.dtype = group.counter
        too_many = group.on_cpu and len(weights) > _MOST_COUNTS_IN_A_CPU_VECTOR
        self._as_vector = len(weights) >= _FEWEST_COUNTS_IN_A_VECTOR and not too_many
        self._positions = {weight: position for position, weight in enumerate(weights)}
        self._vectors: dict[str, Node] = {}

    def of(self, weight: str) -> Node:
        return ops.placeholder(state_name(weight, COUNTER), (), self.dtype) + 1

    def mapped(self, key: str, function: Callable[[Node], Node], weight: str) -> Node:
        """A pointwise `function` of one weight's count, which it is given as float64.

        In a large group it is applied to a vector of all the counts, so that a GPU spreads the work over its
        threads. All weights share the vector of results, which `key` names.
        """
        if not self._as_vector:
            return function(ops.cast(self.of(weight), torch.float64))
        if key not in self._vectors:
            self._vectors[key] = function(self._vector)
        return ops.select(self._vectors[key], 0, self._positions[weight])

    @functools.cached_property
    def _vector(self) -> Node:
        return ops.cast(ops.stack([self.of(weight) for weight in self._positions]), torch.float64)


class Update:
    """One weight's view of the optimizer: it reads hyperparameters and state, and records the next state."""

    def __init__(self, name: str, weight: Node, index: int, group: WeightGroup, counts: StepCounts) -> None:
        self.rule, self.options = group.rule, group.options
        self.math = group.math(weight.dtype)
        self.inputs: dict[str, Node] = {}
        self.updates: dict[str, Node] = {}
        self._name, self._weight, self._index, self._counts = name, weight, index, counts

    def scalar(self, key: str) -> Node:
        return self._input(scalar_name(self._index, key), (), torch.float64)

    def moment(self, key: str) -> Node:
        return ops.widened(self._input(state_name(self._name, key), self._weight.shape, self._weight.dtype))

    def keep(self, key: str, value: Node) -> Node:
        name = state_name(self._name, key)
        self.updates[name] = ops.cast(value, self.inputs[name].dtype)
        return value

    def count_step(self) -> None:
        self._input(state_name(self._name, COUNTER), (), self._counts.dtype)
        self.keep(COUNTER, self._counts.of(self._name))

    def of_count(self, key: str, function: Callable[[Node], Node]) -> Node:
        """A number that depends on which step this is, from 1. Call `count_step` too."""
        # Casting last gives each weight's number a buffer of its own, so equal weights still share a kernel.
        return self.math.number(self._counts.mapped(key, function, self._name))

    def started(self) -> Node:
        flag = self._input(state_name(self._name, STARTED), (), torch.float32)
        self.keep(STARTED, ops.full((), 1, torch.float32))
        return flag > 0

    def _input(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Node:
        return self.inputs.setdefault(name, ops.placeholder(name, shape, dtype))


def _penalized(weight: Node, gradient: Node, update: Update) -> Node:
    if "weight_decay" not in update.options:
        return gradient
    return update.math.add(gradient, weight, alpha=update.scalar("weight_decay"))


def sgd(weight: Node, gradient: Node, update: Update) -> Node:
    math = update.math
    direction = gradient = _penalized(weight, gradient, update)
    if "momentum" in update.options:
        momentum, share = update.scalar("momentum"), None
        if "dampening" in update.options:  # a new buffer takes its first gradient undamped
            share = ops.where(update.started(), 1 - update.scalar("dampening"), 1)
        carried = math.mul(update.moment("momentum_buffer"), momentum)
        direction = update.keep("momentum_buffer", math.add(carried, gradient, alpha=share))
        if "nesterov" in update.options:
            direction = math.add(gradient, direction, alpha=momentum)
    return math.sub(weight, direction, alpha=update.scalar("lr"))


def adam(weight: Node, gradient: Node, update: Update) -> Node:
    math = update.math
    rate, beta1, beta2 = update.scalar("lr"), update.scalar("beta1"), update.scalar("beta2")
    if {"weight_decay", "decoupled_weight_decay"} <= update.options:
        weight = math.mul(weight, 1 - rate * update.scalar("weight_decay"))
    else:
        gradient = _penalized(weight, gradient, update)
    mean = update.keep("exp_avg", math.average(update.moment("exp_avg"), gradient, beta1))
    square = update.keep("exp_avg_sq", math.average_square(update.moment("exp_avg_sq"), gradient, beta2))
    if "amsgrad" in update.options:
        square = update.keep("max_exp_avg_sq", apply("maximum", update.moment("max_exp_avg_sq"), square))
    update.count_step()

    # Both averages start at zero, so at first they are too small by a factor of 1 - beta ** count.
    def bias_of_root(count: Node) -> Node:
        return apply("sqrt", 1 - apply("pow", beta2, count))

    step_size = update.of_count("step size", lambda count: rate / (1 - apply("pow", beta1, count)))
    if math.rounds:
        root = math.stored(math.sqrt(square) / update.of_count("bias", bias_of_root))
    else:  # a product is cheaper than a quotient
        root = math.sqrt(square) * update.of_count("correction", lambda count: 1 / bias_of_root(count))
    return math.sub_quotient(weight, mean, math.add_epsilon(root, update.scalar("eps")), step_size)


def rmsprop(weight: Node, gradient: Node, update: Update) -> Node:
    math = update.math
    update.count_step()
    gradient = _penalized(weight, gradient, update)
    decay = update.scalar("alpha")
    square = update.keep("square_avg", math.average_square(update.moment("square_avg"), gradient, decay))
    if "centered" in update.options:
        mean = update.keep("grad_avg", math.average(update.moment("grad_avg"), gradient, decay))
        square = math.stored(square - mean * mean)
    root = math.add_epsilon(math.sqrt(square), update.scalar("eps"))
    if "momentum" not in update.options:
        return math.sub_quotient(weight, gradient, root, update.scalar("lr"))
    carried = math.mul(update.moment("momentum_buffer"), update.scalar("momentum"))
    direction = update.keep("momentum_buffer", math.add(carried, gradient / root))
    return math.sub(weight, direction, alpha=update.scalar("lr"))


def adagrad(weight: Node, gradient: Node, update: Update) -> Node:
    math = update.math
    update.count_step()
    gradient = _penalized(weight, gradient, update)
    total = update.keep("sum", math.stored(update.moment("sum") + gradient * gradient))
    rate, decay = update.scalar("lr"), update.scalar("lr_decay")
    step_size = update.of_count("step size", lambda count: rate / (1 + (count - 1) * decay))
    root = math.add_epsilon(math.sqrt(total), update.scalar("eps"))
    return math.sub_quotient(weight, gradient, root, step_size)


def sparse_adam(weight: Node, gradient: Node, update: Update) -> Node:
    """For the rows that the gradient has. Unlike in Adam, epsilon is added before the bias is corrected."""
    math = update.math
    rate, beta1, beta2 = update.scalar("lr"), update.scalar("beta1"), update.scalar("beta2")
    mean = update.keep("exp_avg", math.average(update.moment("exp_avg"), gradient, beta1))
    square = update.keep("exp_avg_sq", math.average_square(update.moment("exp_avg_sq"), gradient, beta2))
    update.count_step()

    def step_size(count: Node) -> Node:
        return rate * apply("sqrt", 1 - apply("pow", beta2, count)) / (1 - apply("pow", beta1, count))

    root = math.add_epsilon(math.sqrt(square), update.scalar("eps"))
    return math.sub_quotient(weight, mean, root, update.of_count("step size", step_size))


@dataclass(frozen=True)
class Algorithm:
    """An optimizer. Its names are the keys of torch's parameter groups, with `betas` split in two."""

    function: Callable[[Node, Node, Update], Node]
    scalars: tuple[str, ...]
    options: tuple[str, ...]
    # Values under which a step from zero state subtracts lr * gradient / eps. Other scalars are then zero.
    neutral: Mapping[str, float] = field(default_factory=dict, compare=False)
    # Given a group's options: whether a row that gets no gradient stays as it is, and its state too.
    spares_rows: Callable[[frozenset[str]], bool] = field(default=lambda options: False, compare=False)
    only_sparse: bool = False  # it takes no dense gradient, and keeps its counts as Python's integers
    is_linear: bool = False  # whether, where it spares rows, it only adds a multiple of the gradient
    starts_from_zero: bool = True  # if not, only torch can make the state of a weight that has none

    def plain_descent(self, rate: float) -> dict[str, float]:
        """Hyperparameters under which a step from zero state subtracts `rate` times the gradient.

        That is how verification reads gradients that are never stored.
        """
        values = {**self.neutral, "lr": rate * self.neutral.get("eps", 1.0)}
        return {key: values.get(key, 0.0) for key in self.scalars}


_ADAM = Algorithm(
    adam,
    scalars=("lr", "beta1", "beta2", "eps", "weight_decay"),
    options=("weight_decay", "decoupled_weight_decay", "amsgrad", "maximize", "fused", "foreach"),
    # eps dwarfs the gradient's size in the denominator. With this beta2, no square overflows float16.
    neutral={"eps": 2.0**40, "beta2": 1 - 2.0**-17},
)
RULES: dict[type, Algorithm] = {
    torch.optim.SGD: Algorithm(
        sgd,
        scalars=("lr", "momentum", "dampening", "weight_decay"),
        options=("weight_decay", "momentum", "dampening", "nesterov", "maximize", "fused", "foreach"),
        spares_rows=lambda options: options.isdisjoint({"weight_decay", "momentum"}),
        is_linear=True,
    ),
    torch.optim.Adam: _ADAM,
    torch.optim.AdamW: _ADAM,
    torch.optim.RMSprop: Algorithm(
        rmsprop,
        scalars=("lr", "alpha", "eps", "momentum", "weight_decay"),
        options=("weight_decay", "momentum", "centered", "maximize", "foreach"),
        neutral={"alpha": 1.0, "eps": 1.0},  # the averages stay zero
    ),
    torch.optim.Adagrad: Algorithm(
        adagrad,
        scalars=("lr", "lr_decay", "eps", "weight_decay"),
        options=("weight_decay", "eps", "maximize", "fused", "foreach"),
        neutral={"eps": 2.0**40},
        spares_rows=lambda options: "weight_decay" not in options and "eps" in options,
        starts_from_zero=False,
    ),
    torch.optim.SparseAdam: Algorithm(
        sparse_adam,
        scalars=("lr", "beta1", "beta2", "eps"),
        options=("maximize",),
        neutral={"eps": 2.0**40},
        spares_rows=lambda options: True,
        only_sparse=True,
    ),
}
BY_NAME = {kind.__name__: rule for kind, rule in RULES.items()}


@dataclass(frozen=True)
class UpdatePlan:
    """Everything about an update that cannot change without recompiling."""

    groups: tuple[WeightGroup, ...]  # those of every optimizer, in order
    clips: bool
    keeps_norm: bool = False  # whether clipping writes NORM
    sparse: frozenset[str] = frozenset()  # the weights whose gradients are sparse tensors in torch

    def for_sparse(self, sparse: Collection[str], dtypes: Mapping[str, torch.dtype]) -> "UpdatePlan | None":
        """The plan when these weights have sparse gradients, or None if torch must take the step.

        That is so where torch raises an error, where its state is itself sparse, as a momentum buffer is,
        and in half precision, where it rounds after each index.
        """
        for group in self.groups:
            takes_sparse = group.rule.spares_rows(group.options) and "fused" not in group.options
            for name in group.weights:
                if name in sparse and (not takes_sparse or self.clips or dtypes[name] in HALVES):
                    return None
                if name not in sparse and group.rule.only_sparse:
                    return None
        return replace(self, sparse=frozenset(sparse))


def clipped(gradients: Mapping[str, Node], max_norm: Node) -> tuple[dict[str, Node], Node]:
    """The gradients and their norm, as `clip_grad_norm_` has them.

    In half precision, that rounds each norm, and each step towards the scale.
    The norm is summed in double precision, so that ranks whose programs add in another order still agree.
    """
    squares = [_squared_norm(gradient) for gradient in gradients.values()]
    dtype = functools.reduce(torch.promote_types, (gradient.dtype for gradient in gradients.values()))
    norm = rounded(apply("sqrt", ops.reduce("sum", ops.stack(squares), keepdims=False)), dtype)
    if dtype in HALVES:  # torch divides a number by a tensor through the tensor's reciprocal
        reciprocal = rounded(1 / rounded(norm + _CLIPPING_EPSILON, dtype), dtype)
        ratio = rounded(max_norm * reciprocal, dtype)
    else:
        ratio = max_norm / (norm + _CLIPPING_EPSILON)
    scale = apply("minimum", ratio, 1)

    def scaled(gradient: Node) -> Node:
        wide = ops.widened(gradient)
        return ops.cast(wide * ops.cast(scale, wide.dtype), gradient.dtype)

    return {name: scaled(gradient) for name, gradient in gradients.items()}, ops.cast(norm, dtype)


def _squared_norm(gradient: Node) -> Node:
    double = ops.cast(ops.widened(gradient), torch.float64)
    rows = _few_rows(gradient)
    total = rows.sum_of_squares() if rows else ops.reduce("sum", double * double, keepdims=False)
    if gradient.dtype not in HALVES:
        return total
    norm = rounded(apply("sqrt", total), gradient.dtype)
    return norm * norm


def _few_rows(gradient: Node) -> AddedRows | None:
    rows = AddedRows.of_gradient(gradient)
    return rows if rows and rows.are_few else None


def _next_values(name: str, weight: Node, gradient: Node, update: Update, sparse: bool) -> dict[str, Node]:
    """Of a weight and its state. Rows of a table that the update leaves alone keep their old values."""

    def stepped(weight: Node, gradient: Node) -> Node:
        gradient = -ops.widened(gradient) if "maximize" in update.options else ops.widened(gradient)
        return ops.cast(update.rule.function(ops.widened(weight), gradient, update), weight.dtype)

    moving = None  # for each row, whether it may change
    if sparse:
        rows = AddedRows.of_gradient(gradient)
        assert rows is not None
        if update.rule.is_linear:  # torch too adds each entry by itself
            moves = stepped(ops.zeros_like(rows.values), rows.values)
            return {name: ops.scatter_add(weight, rows.column, moves, 0)}
        moving = rows.hits(rows.column >= 0) > 0
    # In float16 an epsilon can round to zero, and then a gradient of zero makes NaN.
    elif update.rule.spares_rows(update.options) and weight.dtype != torch.float16:
        moving = rows.hits() > 0 if (rows := _few_rows(gradient)) else None
    new = {name: stepped(weight, gradient), **update.updates}
    old = {name: weight, **update.inputs}
    return {key: ops.where(moving, x, old[key]) if moving and x.rank else x for key, x in new.items()}


def clip(gradients: Mapping[str, Node], clips: bool, keeps_norm: bool) -> Graph:
    """What comes before any optimizer. The outputs are the gradients that it is to take."""
    # The lookups of one table make one scatter.
    gradients = {name: rows.dense() if (rows := _few_rows(x)) else x for name, x in gradients.items()}
    if not (clips and gradients):
        return Graph({}, gradients)
    inputs = {MAX_NORM: ops.placeholder(MAX_NORM, (), torch.float64)}
    with originating("clip_grad_norm"):
        gradients, norm = clipped(gradients, inputs[MAX_NORM])
    if not keeps_norm:
        return Graph(inputs, gradients)
    return Graph(inputs | {NORM: ops.placeholder(NORM, (), norm.dtype)}, gradients, {NORM: norm})


def optimize(
    plan: UpdatePlan, weights: Mapping[str, Node], gradients: Mapping[str, Node]
) -> tuple[dict[str, Node], dict[str, Node]]:
    """The inputs that the update adds to a graph, and its updates. Weights with no gradient are skipped."""
    clipping = clip(gradients, plan.clips, plan.keeps_norm)
    inputs, gradients, updates = dict(clipping.inputs), clipping.outputs, dict(clipping.updates)
    for index, group in enumerate(plan.groups):
        names = [name for name in group.weights if name in gradients]
        counts = StepCounts(names, group)
        for name in names:
            update = Update(name, weights[name], index, group, counts)
            with originating("optimizer"):
                updates |= _next_values(name, weights[name], gradients[name], update, name in plan.sparse)
            inputs |= update.inputs
    return inputs, updates
