"""Traces a function once for ranges, and interprets it with padding that holds NaN and bad indices."""

import torch
from exporting import CPU, SEED
from poisoning import poisoned

from nnf_trainer.frontend.dynamism import Dynamism, Range
from nnf_trainer.frontend.eager_draws import same_draws
from nnf_trainer.frontend.objective import Objective
from nnf_trainer.frontend.scalars.formulas import AssumptionError, with_formulas
from nnf_trainer.graph.autodiff import gradients
from nnf_trainer.graph.interpreter import evaluate
from nnf_trainer.graph.ir import full
from nnf_trainer.guards.retrace import trace
from nnf_trainer.onnx_io.importer import to_graph
from nnf_trainer.support import trees


def interpreted(exported, batch):
    """The result, and the gradient of each trained input."""
    graph, numbers = to_graph(exported.model), with_formulas(batch, exported.script)
    given = {name: x.detach() for name, x in exported.captured.items()} | {"seed": SEED}
    for name, position in exported.fed.items():
        if position < len(batch):
            given[name] = poisoned(batch[position], graph.inputs[name].shape)
        else:
            given[name] = torch.tensor(numbers[position], dtype=graph.inputs[name].dtype)
    feeds = {node: given[name].to(node.dtype) for name, node in graph.inputs.items()}
    for check, holds in zip(graph.checks, evaluate([check.holds for check in graph.checks], feeds, CPU)):
        assert holds, check.message
    outputs = dict(zip(graph.outputs, evaluate(list(graph.outputs.values()), feeds, CPU)))
    loss, weights = graph.outputs["loss"], [graph.inputs[name] for name in exported.trained]
    found = dict(zip(exported.trained, gradients([loss], [full((), 1, loss.dtype)], weights)))
    found = {name: x for name, x in found.items() if x is not None}
    return exported.result(outputs, numbers), dict(zip(found, evaluate(list(found.values()), feeds, CPU)))


class Ranged:
    """One trace of `function(*batch)`, which trains `module`. `ranges` maps groups of axes to capacities."""

    def __init__(self, function, module, batch, ranges):
        self.function = function
        objective = Objective(
            function,
            CPU,
            [x for x in module.parameters() if x.requires_grad],
            names=dict(module.named_parameters()) | dict(module.named_buffers()),
            modules=dict(module.named_modules()),
            roots={"function": function, "module": module},
            dynamism=Dynamism(SEED, tuple(Range(*each) for each in ranges.items())),
        )
        self.exported = trace(objective, (batch, {}), lambda module: None).outcome
        if isinstance(self.exported, Exception):
            raise self.exported
        dynamism = self.exported.dynamism
        self.causes = list(dict.fromkeys([*dynamism.exact_axes.values(), *dynamism.exact_lines.values()]))

    def takes(self, *batch):
        """Whether its guards on sizes hold."""
        try:
            with_formulas(batch, self.exported.script)
        except AssumptionError:
            return False
        return True

    def assert_follows_eager(self, *batch, rtol=1e-8, atol=1e-9):
        assert not self.causes
        result, found = interpreted(self.exported, batch)
        with same_draws(SEED):
            expected = self.function(*batch)
            weights = [self.exported.captured[name] for name in self.exported.trained]
            slopes = torch.autograd.grad(trees.find_loss(expected), weights, allow_unused=True)
        torch.testing.assert_close(trees.tensors_in(result), trees.tensors_in(expected), rtol=rtol, atol=atol)
        slopes = {name: x for name, x in zip(self.exported.trained, slopes) if x is not None}
        torch.testing.assert_close(found, slopes, rtol=rtol, atol=atol)
