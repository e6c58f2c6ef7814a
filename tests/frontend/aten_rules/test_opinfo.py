"""PyTorch's own operator samples, exported and interpreted, against eager values and gradients."""

import random

import onnx
import pytest
import torch
from exporting import CPU, SEED, interpret
from torch.testing._internal.common_methods_invocations import op_db

from nnf_trainer.errors import UnsupportedError
from nnf_trainer.export import export, in_memory_order, same_draws
from nnf_trainer.support import trees

OPS = {op.full_name: op for op in op_db}
pytestmark = pytest.mark.filterwarnings("ignore")

QUICK = """
    add addmm amax arange argmax as_strided baddbmm cat clamp constant_pad_nd cumsum diagonal
    div.floor_rounding einsum flip gather index_add index_fill index_put index_select log_softmax logsumexp
    lt masked_fill max.reduction_with_dim mean pow remainder repeat roll scatter scatter_add slice_scatter
    sort split std topk tril unfold var where __getitem__ linalg.vector_norm linalg.inv fft.rfft
    nn.functional.adaptive_avg_pool2d nn.functional.avg_pool2d nn.functional.batch_norm
    nn.functional.binary_cross_entropy_with_logits nn.functional.conv1d nn.functional.conv_transpose2d
    nn.functional.cross_entropy nn.functional.elu nn.functional.embedding nn.functional.gelu
    nn.functional.group_norm nn.functional.hardswish nn.functional.interpolate.bilinear
    nn.functional.interpolate.nearest nn.functional.layer_norm nn.functional.max_pool2d
    nn.functional.pad.reflect nn.functional.scaled_dot_product_attention nn.functional.softplus
""".split()  # noqa: SIM905

# Some samples of these are refused, and a step that used them would run in eager PyTorch.
REFUSED = {
    "it gives Python a tensor's value": "item allclose equal cov corrcoef narrow tensor_split",
    "its result's shape depends on values": (
        "masked_select masked_scatter nonzero argwhere unique unique_consecutive repeat_interleave bincount "
        "__getitem__ linalg.lstsq linalg.lstsq.grad_oriented nn.functional.one_hot"
    ),
    "it takes or makes a sparse tensor": "sparse.sampled_addmm sparse.mm.reduce to_sparse",
    "it changes a tensor's memory in place": "resize_ resize_as_",
    "it makes a tensor of uint64": "hash_tensor",
    "the kernel draws its own dropout mask": "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu",
}
if torch.__version__ < "2.14":
    REFUSED["it checks its quantiles in Python"] = "quantile nanquantile"
# These are not compared.
SKIPPED = {
    "its values are arbitrary": "empty empty_like empty_strided empty_permuted new_empty new_empty_strided",
    "its second and third results, which no layer exposes, get no gradient": "native_group_norm",
}
# In float16 we compute these in float32 throughout, and so are nearer the exact value than eager is.
SKIPPED_IN_FLOAT16 = {
    "eager overflows half way": "pow __rpow__ nn.functional.soft_margin_loss",
    "eager rounds the quotient before it truncates it": "fmod",
}
TOLERANCES = {torch.float64: 1e-7, torch.float32: 2e-4, torch.bfloat16: 6e-2, torch.float16: 1e-2}


def weighted_sum(outputs):
    """A loss under which each element of each output has a cotangent of its own."""
    total = torch.zeros((), dtype=torch.float64)
    for output in outputs:
        if output.requires_grad:
            weights = torch.arange(1, output.numel() + 1, dtype=torch.float64).sin().reshape(output.shape)
            total = total + (output * weights).sum()
    return total


def check_sample(function, sample, dtype):
    """Returns whether the sample could be compared: eager PyTorch rejects some."""
    leaves, structure = trees.flatten((sample.input, sample.args, sample.kwargs))
    leaves = [x.detach().clone().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x for x in leaves]
    trained = [x for x in leaves if torch.is_tensor(x) and x.requires_grad]
    fed = {i: x for i, x in enumerate(leaves) if torch.is_tensor(x) and not x.requires_grad}

    def objective(batch):
        first, args, kwargs = trees.unflatten(structure, [batch.get(i, x) for i, x in enumerate(leaves)])
        returned = function(first, *args, **kwargs)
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
        assert (name in gradients) == (slope is not None), "no gradient is not the same as one of zero"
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


def listed(name, table):
    return next((reason for reason, names in table.items() if name in names.split()), None)


def check_op(name, dtype, count, in_place=False):
    info = OPS[name]
    if reason := listed(name, SKIPPED) or (dtype == torch.float16 and listed(name, SKIPPED_IN_FLOAT16)):
        pytest.skip(reason)
    differentiable = info.supports_autograd and dtype.is_floating_point
    samples = list(info.sample_inputs("cpu", dtype, requires_grad=differentiable))
    function = (
        (lambda x, *args, **kwargs: info.inplace_variant(x.clone(), *args, **kwargs)) if in_place else info.op
    )
    samples = [sample for sample in samples if not (in_place and sample.broadcasts_input)]
    compared = 0
    for sample in random.Random(0).sample(samples, min(count, len(samples))):
        try:
            compared += check_sample(function, sample, dtype)
        except UnsupportedError:
            if not listed(name, REFUSED):
                raise
    if not compared:
        pytest.skip(listed(name, REFUSED) or "eager PyTorch rejects these samples")


def supporting(dtype):
    return [
        name
        for name, info in OPS.items()
        if dtype in info.supported_dtypes("cpu") and "jiterator" not in name
    ]


@pytest.mark.parametrize("name", QUICK)
def test_common_operators(name):
    check_op(name, torch.float32, count=3)


@pytest.mark.slow
@pytest.mark.parametrize("name", supporting(torch.float64))
def test_every_operator(name):
    check_op(name, torch.float64, count=12)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in supporting(torch.float64) if OPS[name].inplace_variant])
def test_every_operator_in_place(name):
    check_op(name, torch.float64, count=3, in_place=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        (name, dtype)
        for dtype in (torch.bfloat16, torch.float16, torch.int64, torch.bool)
        for name in supporting(dtype)
    ],
    ids=str,
)
def test_every_operator_on_other_dtypes(name, dtype):
    check_op(name, dtype, count=2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("divisors", [(), (1,), (40, 101)])
def test_half_precision_quotients_are_truncated_as_in_eager(dtype, divisors):
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.rand(shape, generator=generator) + 0.1 for shape in ((40, 101), divisors))
    batch = {"a": (a * 20).to(dtype), "b": b.to(dtype)}

    def objective(batch):
        return torch.div(batch["a"], batch["b"], rounding_mode="trunc")

    exported = export(objective, [batch], {}, device=CPU, trained=[], names={}, needs_loss=False)
    assert torch.equal(interpret(exported, batch)[0], objective(batch))
