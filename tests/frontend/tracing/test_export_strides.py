"""A batch's strides are traced as they are, and are noted only where they can matter."""

import pytest
import torch
import torch.nn.functional as F
from exporting import Probe, batch, cases, export_module, interpret

LAYOUTS = {
    "contiguous": batch,
    "transposed": lambda: batch().T.contiguous().T,
    "gaps": lambda: torch.cat([batch(), batch()], 1)[:, :4],
}


def write_to_the_flattened_batch(m, x):
    x.flatten().div_(2)
    return m.a(x)


def write_after_contiguous(m, x):
    kept = x.contiguous()
    x.mul_(3)
    return m.a(kept)


def write_to_a_reshaped_result(m, x):
    y = x.exp()
    y.reshape(-1).add_(1)
    return m.a(y)


def write_to_the_reshaped_transpose(m, x):
    y = x * 2
    torch.ravel(y.T).neg_()
    return m.a(y)


def write_inside_vmap(m, x):
    y = x[None] * 2
    torch.func.vmap(lambda part: part.flatten().add_(1))(y)
    return m.a(y)


def write_after_a_memory_format(m, x):
    y = x.view(3, 2, 2) + torch.ones(2, 1, 1, 1)
    y.to(memory_format=torch.channels_last).zero_()
    return m.a(y.reshape(6, 4))


SHOWING = {
    "is_contiguous": lambda m, x: m.a(x) if x.is_contiguous() else m.b(x),
    "stride_of_a_result": lambda m, x: m.a(x) * x.sin().stride(0),
    "as_strided": lambda m, x: m.a((x + 1).as_strided((3, 4), (4, 1))),
    **{
        function.__name__: function
        for function in (
            *(write_to_the_flattened_batch, write_after_contiguous, write_to_a_reshaped_result),
            *(write_to_the_reshaped_transpose, write_inside_vmap, write_after_a_memory_format),
        )
    },
}
INDIFFERENT = {
    "flatten": lambda m, x: m.a(x.flatten().view(3, 4).contiguous()),
    "write_before_flatten": lambda m, x: m.a((x * 2).relu_().flatten()[:4]),
    "write_after_a_matmul": lambda m, x: m.a(x).reshape(-1).relu_() * m.b(x).stride(0),
    "write_to_a_clone": lambda m, x: m.a(x.clone(memory_format=torch.contiguous_format).mul_(2)),
    "rows": lambda m, x: m.a(x[0]) * F.pad(x[1, 1:], (1, 0)),
}


@cases(SHOWING)
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_strides_that_show_are_followed_and_noted(function, layout):
    module, x, written = Probe(function), layout(), layout()
    exported = export_module(module, x)
    loss, _, updates = interpret(exported, x)
    torch.testing.assert_close((loss, updates.get("input_0", x)), (module(written), written))
    assert exported.strides == {0: x.stride()}


@cases(INDIFFERENT)
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_strides_that_cannot_matter_are_not_noted(function, layout):
    module = Probe(function)
    exported = export_module(module, layout())
    torch.testing.assert_close(interpret(exported, batch())[0], module(batch()))
    assert exported.strides == {}


def test_an_expanded_batch_is_noted_only_if_its_rows_are_taken_for_each_other():
    x = batch()[0].expand(3, 4)
    assert export_module(Probe(lambda m, x: m.a(x[:, None] * 2)), x).strides == {}
    assert export_module(Probe(lambda m, x: m.a(x[0]) * x[1]), x).strides == {0: (0, 1)}


def test_only_the_leaf_that_shows_is_noted():
    module = Probe(lambda m, x, y: m.a(x) * y * y.stride(0))
    assert export_module(module, batch(), batch()).strides == {1: (4, 1)}


def test_outputs_that_share_an_inputs_storage_are_listed():
    class Views(Probe):
        def forward(self, x):
            shared = [x.T, self.a.weight.detach().diagonal(), self.state, self.state[x.argmax() % 3]]
            copies = [self.state.clone(), self.state.T.reshape(-1), x * 1]
            return {"loss": self.a(x).sum(), "shared": shared, "copies": copies}

    assert export_module(Views(None), batch()).output_aliases == {
        "output_1": "input_0",
        "output_2": "a.weight",
        "output_3": "state",
        "output_4": "state",
    }
