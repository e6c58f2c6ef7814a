"""The graph that Dynamo hands over, as an ordinary function of tensors and numbers."""

import linecache
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import checkpoint

from .splitting import GraphFunction, split

_CHECKPOINTS = ("tag_activation_checkpoint", "wrap_activation_checkpoint")
_GENERATED_LINE = re.compile(r"(<eval_with_key>[^:]*(?::\d+ in \w+)?):(\d+)")
_USER_LINE = re.compile(r'File "([^"]+)", line (\d+)')


class FxCode:
    def __init__(self, module: fx.GraphModule, example_inputs: Sequence[Any]) -> None:
        self._module = module
        graphs = [x for x in module.modules() if isinstance(x, fx.GraphModule)]
        placeholders = module.graph.find_nodes(op="placeholder")
        self._boxed = [i for i, pair in enumerate(zip(placeholders, example_inputs)) if _is_boxed(*pair)]
        for position in self._boxed:
            _unbox(placeholders[position])
        for node in [node for x in graphs for node in x.graph.nodes if _name_of(node) in _CHECKPOINTS]:
            node.target, node.kwargs = _checkpointed, {}
        for graph in graphs:
            graph.recompile()

        self._calls = [node for x in graphs for node in x.graph.nodes if node.op.startswith("call")]
        checkpoints = [node for node in self._calls if node.target is _checkpointed]
        self.operators, self.has_checkpoints = len(self._calls), bool(checkpoints)
        # The arguments that a checkpoint takes, and so reads again in the backward pass.
        self.checkpointed = [
            i for i, x in enumerate(placeholders) if not x.users.keys().isdisjoint(checkpoints)
        ]
        # The tensors whose sizes Dynamo has seen change, and lets change.
        self.changing = frozenset(i for i, x in enumerate(placeholders) if _has_symbolic_size(x))
        names = list(map(_name_of, self._calls))
        self.leaves_autocast_open = names.count("_enter_autocast") != names.count("_exit_autocast")

    def arguments(self, given: Sequence[Any]) -> Sequence[Any]:
        """Those that Dynamo gives, with numbers in place of boxes. It can be called with either."""
        if not self._boxed:
            return given
        args = list(given)
        for position in self._boxed:
            args[position] = args[position].item()
        return args

    def __call__(self, args: Sequence[Any]) -> Sequence[Any]:
        return self._module.forward(*args)

    def split_at_numbers(self, compile: Callable[["FxCode"], GraphFunction]) -> GraphFunction:
        """The same function, in parts, so that each box is read only when the graph comes to it."""
        cuts = set(self._module.graph.find_nodes(op="call_function", target=_number))
        return split(self._module, cuts, lambda *part: compile(FxCode(*part)))

    @property
    def start(self) -> str:
        """The line of the user's code at which it starts."""
        return next(filter(None, map(_user_line, self._calls)), self._first_module())

    def _first_module(self) -> str:
        """For code that is all torch's own, such as an `nn.Sequential`."""
        stacks = (node.meta.get("nn_module_stack", {}) for node in self._calls)
        kinds = [kind for stack in stacks for _, kind in stack.values() if isinstance(kind, type)]
        return f"a {kinds[0].__name__} module" if kinds else "a line of torch's own"

    def with_user_lines(self, message: str) -> str:
        """Replaces the lines of generated code that `message` cites by those from which they came."""

        def user_line(match: re.Match[str]) -> str:
            assigned = linecache.getline(match[1], int(match[2])).partition("=")[0].strip()
            return next((_user_line(x) for x in self._calls if x.name == assigned), None) or self.start

        return _GENERATED_LINE.sub(user_line, message)


def with_held_tensors_first(module: fx.GraphModule) -> tuple[fx.GraphModule, list[Tensor]]:
    """A module that takes them as arguments. Dynamo has a graph hold an optimizer's weights and state."""
    values = {x.name: operator.attrgetter(x.target)(module) for x in module.graph.find_nodes(op="get_attr")}
    held = {name: x for name, x in values.items() if isinstance(x, Tensor)}
    if not held:
        return module, []
    graph = fx.Graph()  # Dynamo still reads its own
    copies = {x: graph.placeholder(x.name) for x in module.graph.nodes if x.name in held}
    graph.output(graph.graph_copy(module.graph, dict(copies)))
    return fx.GraphModule(module, graph), [held[x.name] for x in copies]


def _name_of(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "")


def _user_line(node: fx.Node) -> str | None:
    lines = _USER_LINE.findall(node.stack_trace or "")
    return ":".join(lines[-1]) if lines else None


def _has_symbolic_size(placeholder: fx.Node) -> bool:
    example = placeholder.meta.get("example_value")
    return isinstance(example, Tensor) and any(isinstance(size, torch.SymInt) for size in example.shape)


def _is_boxed(placeholder: fx.Node, example: Any) -> bool:
    """Whether the graph only takes a number out of it. Dynamo passes a float that changes in that way."""
    only_read = all((user.op, user.target) == ("call_method", "item") for user in placeholder.users)
    return bool(placeholder.users) and only_read and isinstance(example, Tensor) and example.is_cpu


def _unbox(placeholder: fx.Node) -> None:
    for user in list(placeholder.users):
        with placeholder.graph.inserting_before(user):
            number = placeholder.graph.call_function(_number, (placeholder,))
        user.replace_all_uses_with(number, propagate_meta=True)
        placeholder.graph.erase_node(user)


def _number(boxed: Any) -> Any:
    return boxed.item() if isinstance(boxed, Tensor) else boxed


def _checkpointed(body: fx.GraphModule, *args: Any) -> Any:
    """Dynamo's own operator is meant only for Inductor: when it is run, it recomputes with other draws."""
    return checkpoint(body, *args, use_reentrant=False)
