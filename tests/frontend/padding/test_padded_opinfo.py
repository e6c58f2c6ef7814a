"""PyTorch's own operator samples, with padding that holds NaN and bad indices, against eager."""

import itertools
import random
from dataclasses import replace

import pytest
import torch
from exporting import CPU, SEED
from ranged import interpreted
from torch.testing._internal.common_methods_invocations import op_db

from nnf_trainer.errors import UnsupportedError
from nnf_trainer.frontend.dynamism import Dynamism, Range, RetraceError
from nnf_trainer.frontend.eager_draws import same_draws
from nnf_trainer.frontend.exporter import export
from nnf_trainer.frontend.objective import Objective
from nnf_trainer.frontend.scalars.symbolic_numbers import NumberInputs
from nnf_trainer.support import trees

OPS = {op.full_name: op for op in op_db}
pytestmark = pytest.mark.filterwarnings("ignore")

# Each of these must keep a size open in at least one of its samples.
PADDED = """
    add addmm amax argmax cat constant_pad_nd cumsum diagonal div.floor_rounding einsum flip gather
    index_add index_put index_select log_softmax logsumexp masked_fill masked_select matmul
    max.reduction_with_dim mean nonzero repeat roll scatter scatter_add sort stack std tril where __getitem__
    linalg.vector_norm nn.functional.adaptive_avg_pool2d nn.functional.avg_pool2d nn.functional.batch_norm
    nn.functional.binary_cross_entropy nn.functional.conv1d nn.functional.conv_transpose2d
    nn.functional.cross_entropy nn.functional.dropout nn.functional.embedding nn.functional.group_norm
    nn.functional.linear nn.functional.max_pool1d nn.functional.max_pool2d nn.functional.pad.reflect
    nn.functional.scaled_dot_product_attention
""".split()  # noqa: SIM905
ARBITRARY = ("empty", "new_empty", "native_group_norm")  # how the names begin of those that are not compared


def weighted_sum(outputs):
    """Each element has a cotangent of its own, which is NaN in the padding."""
    total = torch.zeros((), dtype=torch.float64)
    for output in filter(lambda x: x.requires_grad, outputs):
        weights = torch.ones((), dtype=torch.float64)
        for size in output.shape:
            weights = weights[..., None] * 1.7 + (size - 0.5 - torch.arange(size)).sqrt()
        total = total + (output * weights.sin()).sum()
    return total


def traced(objective, batch):
    while True:
        try:
            return export(objective, batch, {}, NumberInputs())
        except RetraceError as request:
            objective = replace(objective, dynamism=request.dynamism)


def check_sample(function, sample, sizes):
    """The axes that have one of these sizes are to change. Returns whether any size stayed open."""
    leaves, structure = trees.flatten((sample.input, sample.args, sample.kwargs))
    places = [i for i, x in enumerate(leaves) if torch.is_tensor(x)]
    batch = [leaves[i].detach().contiguous().clone() for i in places]
    shifts = {
        i: torch.zeros_like(x, requires_grad=True) for i, x in zip(places, batch) if leaves[i].requires_grad
    }

    def objective(*tensors):
        given = dict(zip(places, tensors))
        for i, shift in shifts.items():
            given[i] = given[i] + shift[tuple(map(slice, given[i].shape))]
        first, args, kwargs = trees.unflatten(structure, [given.get(i, x) for i, x in enumerate(leaves)])
        outputs = trees.tensors_in(function(first, *args, **kwargs))
        return {"loss": weighted_sum(outputs), "outputs": outputs}

    try:
        with same_draws(SEED):
            expected = objective(*(x.clone() for x in batch))
            slopes = [None] * len(shifts)
            if expected["loss"].requires_grad:
                slopes = torch.autograd.grad(expected["loss"], list(shifts.values()), allow_unused=True)
    except (RuntimeError, IndexError, ValueError):
        return False
    axes = [(i, dim) for i, x in enumerate(batch) for dim in range(x.dim())]
    ranges = [Range(tuple(x for x in axes if batch[x[0]].shape[x[1]] == n), n + 1 + n % 3) for n in sizes]
    names = {f"x{i}": x for i, x in shifts.items()}
    described = Objective(
        objective, CPU, list(shifts.values()), names=names, dynamism=Dynamism(SEED, tuple(ranges))
    )
    exported = traced(described, batch)
    if not exported.dynamism.origins():
        return False
    result, found = interpreted(exported, batch)
    tolerance = {"rtol": 1e-6, "atol": 1e-6, "equal_nan": True}
    torch.testing.assert_close(result["outputs"], expected["outputs"], **tolerance)
    for name, slope in zip(names, slopes):
        assert (name in found) == (slope is not None), "no gradient is not the same as one of zero"
        if slope is not None:
            torch.testing.assert_close(found[name], slope, **tolerance)
    return True


def check_op(name, count):
    """Returns how many checks had padding."""
    info, chance = OPS[name], random.Random(0)
    cases = []
    for sample in info.sample_inputs("cpu", torch.float64, requires_grad=info.supports_autograd):
        tensors = trees.tensors_in((sample.input, sample.args, sample.kwargs))
        if all(x.layout == torch.strided and not x.is_complex() for x in tensors):
            sizes = sorted({size for x in tensors for size in x.shape if size > 1})
            cases += (
                [(sample, sizes), *((sample, [size]) for size in sizes if len(sizes) > 1)] if sizes else []
            )
    chance.shuffle(cases)

    def outcomes():
        for sample, sizes in cases[:32]:
            try:
                yield check_sample(info.op, sample, sizes)
            except UnsupportedError:  # the samples without padding say which operators may be refused
                continue

    return len(list(itertools.islice(filter(None, outcomes()), count)))


@pytest.mark.parametrize("name", PADDED)
def test_common_operators(name):
    assert check_op(name, count=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        name
        for name, info in OPS.items()
        if torch.float64 in info.supported_dtypes("cpu") and not name.startswith(("jiterator", *ARBITRARY))
    ],
)
def test_every_operator(name):
    if not check_op(name, count=8):
        pytest.skip("it takes exact sizes")
