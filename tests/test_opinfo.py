"""PyTorch's own operator samples, exported and interpreted, against eager values and gradients."""

import onnx
import torch
from exporting import CPU, SEED, interpret
from torch.testing._internal.common_methods_invocations import op_db

from nnf_trainer.export import export, in_memory_order, same_draws
from nnf_trainer.frontend import trees

OPS = {op.full_name: op for op in op_db}
TOLERANCES = {torch.float64: 1e-7, torch.float32: 2e-4, torch.bfloat16: 6e-2, torch.float16: 1e-2}


def weighted_sum(outputs):
    """A loss under which each element of each output has a cotangent of its own."""
    total = torch.zeros((), dtype=torch.float64)
    for output in outputs:
        if output.requires_grad:
            weights = torch.arange(1, output.numel() + 1, dtype=torch.float64).sin().reshape(output.shape)
            total = total + (output * weights).sum()
    return total


def check_sample(info, sample, dtype):
    """Returns whether the sample could be compared: eager PyTorch rejects some."""
    leaves, structure = trees.flatten((sample.input, sample.args, sample.kwargs))
    leaves = [x.detach().clone().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x for x in leaves]
    trained = [x for x in leaves if torch.is_tensor(x) and x.requires_grad]
    fed = {i: x for i, x in enumerate(leaves) if torch.is_tensor(x) and not x.requires_grad}

    def objective(batch):
        first, args, kwargs = trees.unflatten(structure, [batch.get(i, x) for i, x in enumerate(leaves)])
        returned = info.op(first, *args, **kwargs)
        outputs = [
            torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in trees.tensors_in(returned)
        ]
        return {"loss": weighted_sum(outputs), "outputs": outputs}

    try:
        with same_draws(SEED):
            expected = objective({i: x.clone() for i, x in fed.items()})
            slopes = [None] * len(trained)
            if expected["loss"].requires_grad:
                slopes = torch.autograd.grad(expected["loss"], trained, allow_unused=True)
    except (RuntimeError, IndexError, ValueError):
        return False
    names = {f"x{i}": x for i, x in enumerate(trained)}
    exported = export(objective, [fed], {}, device=CPU, trained=trained, names=names)
    onnx.checker.check_model(exported.model)
    result, gradients, _ = interpret(exported, fed)
    tolerance = TOLERANCES.get(dtype, TOLERANCES[torch.float32])
    for got, wanted in zip(result["outputs"], expected["outputs"], strict=True):
        assert_near(got, wanted, tolerance)
    for (name, x), slope in zip(names.items(), slopes):
        wanted = in_memory_order(torch.zeros_like(x) if slope is None else torch.empty_like(x).copy_(slope))
        assert_near(gradients.get(name, torch.zeros_like(wanted)), wanted, tolerance)
    return True


def assert_near(got, wanted, tolerance):
    if not wanted.is_floating_point():
        torch.testing.assert_close(got, wanted, rtol=0, atol=0)
        return
    tolerance = max(tolerance, TOLERANCES[wanted.dtype])
    scale = max([1.0, *wanted.detach().abs().nan_to_num(0, 0).flatten().tolist()])
    torch.testing.assert_close(got, wanted, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
