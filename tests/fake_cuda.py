"""Traces on fake CUDA tensors with no driver, to see the operators that torch would choose on a GPU."""

import contextlib

import pytest
import torch
from exporting import SEED, interpret

from nnf_trainer.export import export, same_draws
from nnf_trainer.frontend.autograd import edges
from nnf_trainer.frontend.autograd.saved_tensors import ancestors
from nnf_trainer.frontend.tracing.fakes import Intercepting
from nnf_trainer.support import trees

CUDA = torch.device("cuda:0")


def run_node(node, cotangents):
    """What autograd's engine does for one node. The engine itself needs a driver."""
    given = [cotangents.get(i) for i in range(len(node._input_metadata))]
    with torch.no_grad():
        is_custom = isinstance(node, torch.autograd.function.BackwardCFunction)
        returned = node.apply(*given) if is_custom else node(*given)
        gradients = list(returned) if isinstance(returned, tuple | list) else [returned]
        for i, (parent, position) in enumerate(node.next_functions):
            if parent is not None and gradients[i] is not None:
                wanted = parent._input_metadata[position]
                gradient = gradients[i].sum_to_size(wanted.shape)
                gradients[i] = (gradient if wanted.dtype.is_complex else gradient.real).to(wanted.dtype)
    return gradients


def grad(outputs, leaves, cotangents, allow_unused):
    """`torch.autograd.grad`, as the tracer calls it for an operator's derivative."""
    totals = {}

    def add(node, position, gradient):
        known = totals.setdefault(node, {})
        known[position] = known[position] + gradient if position in known else gradient

    for output, cotangent in zip(outputs, cotangents):
        add(output.grad_fn, output.output_nr, cotangent)
    found = {}
    for node in sorted(ancestors(*totals), key=lambda node: (not node.next_functions, -node._sequence_nr())):
        if node in totals and hasattr(node, "variable"):
            found[id(node.variable)] = totals[node][0]
        elif node in totals:
            for edge, gradient in zip(node.next_functions, run_node(node, totals[node])):
                if edge[0] is not None and gradient is not None:
                    add(*edge, gradient)
    return [found.get(id(leaf)) for leaf in leaves]


@contextlib.contextmanager
def pretending():
    if torch.cuda.is_available():
        yield
        return
    if not torch.backends.cuda.is_built():
        pytest.skip("this torch was built without CUDA")
    # The pretend device stays for good. Autograd counts devices only once, so have it count first.
    torch.ones((), requires_grad=True).backward()
    torch._C._ensureCUDADeviceGuardSet()
    lifted_on_the_cpu = torch._C._only_lift_cpu_tensors()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "_lazy_init", lambda: None)
        patch.setattr(torch.autograd, "grad", grad)
        patch.setattr(edges, "run_backward", run_node)
        torch._C._set_only_lift_cpu_tensors(True)
        try:
            yield
        finally:
            torch._C._set_only_lift_cpu_tensors(lifted_on_the_cpu)


def on_cuda_and_in_eager(function, tensors):
    """The results of `function(tensors, device)` and the gradients of the tensors, computed twice.

    First as traced on CUDA and interpreted on the CPU, and then from eager PyTorch on the CPU.
    """
    trained = {f"x{i}": x for i, x in enumerate(tensors) if x.requires_grad}

    def objective(device):
        results = trees.tensors_in(function([x.to(device, copy=True) for x in tensors], device))
        results = [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in results]
        loss = torch.zeros((), dtype=torch.float64, device=device)
        for x in results:
            if x.requires_grad:
                weights = torch.arange(1, x.numel() + 1, dtype=torch.float64, device=x.device).sin()
                loss = loss + (x * weights.reshape(x.shape)).sum()
        return {"loss": loss, "results": results}

    with same_draws(SEED):
        expected, slopes = objective(torch.device("cpu")), {}
        if expected["loss"].requires_grad:
            # Under a dispatch mode, `eig` does not refuse a loss that depends on its vectors' phases.
            with Intercepting(lambda op, args, kwargs: op(*args, **kwargs)):
                found = torch.autograd.grad(expected["loss"], list(trained.values()), allow_unused=True)
            slopes = {name: x for name, x in zip(trained, found) if x is not None}
    with pretending():
        exported = export(objective, [CUDA], {}, device=CUDA, trained=list(trained.values()), names=trained)
    result, gradients, _ = interpret(exported, CUDA)
    return (result["results"], gradients), ([x.detach() for x in expected["results"]], slopes)
