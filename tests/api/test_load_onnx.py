"""Files from other tools load, agree with onnxruntime, train, and save."""

import copy
import io
import random
import warnings

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from helpers import Twins, labelled, mlp
from onnx import numpy_helper
from torch import nn

from benchmarks.workloads import lenet
from nnf_trainer import Trainer, UnsupportedError, load_onnx

onnxruntime = pytest.importorskip("onnxruntime")


def export(model, inputs, path, *, dynamo=False, **options):
    """With a symbolic batch size."""
    if dynamo:
        pytest.importorskip("onnxscript")
        options |= {"dynamic_shapes": [{0: "batch"}], "opset_version": 18, "verbose": False}
    else:
        options |= {"dynamic_axes": {"x": {0: "batch"}}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, (inputs,), path, input_names=["x"], dynamo=dynamo, **options)
    return path


def assert_agrees_with_onnxruntime(module, path, **inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    expected = session.run(None, {name: x.numpy() for name, x in inputs.items()})[0]
    torch.testing.assert_close(module(**inputs).detach(), torch.from_numpy(expected), rtol=1e-4, atol=1e-4)


def structure(path):
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.ClearField("raw_data")
        tensor.ClearField("external_data")
    return model


def parsed(text, path, **initializers):
    model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 17, "local": 1]>' + text)
    model.graph.initializer.extend(
        numpy_helper.from_array(np.float32(x), name) for name, x in initializers.items()
    )
    onnx.save(model, path)
    return path


@pytest.mark.parametrize(
    "options", [{"opset_version": 11, "keep_initializers_as_inputs": True}, {"dynamo": True}]
)
def test_lenet_from_each_exporter(options, tmp_path):
    original = lenet().eval()
    path = export(original, torch.randn(2, 1, 28, 28), tmp_path / "lenet.onnx", **options)
    module = load_onnx(path)
    assert sorted(module.state_dict()) == sorted(original.state_dict())
    images, labels = torch.randn(7, 1, 28, 28), torch.randint(10, (7,))
    assert_agrees_with_onnxruntime(module, path, x=images)

    Twins(module, F.cross_entropy).train(images, labels)
    reference = Twins(original, F.cross_entropy)
    for _ in range(3):
        reference.eager_step(images, labels)
    torch.testing.assert_close(dict(module.state_dict()), dict(reference.twin.state_dict()))

    (tmp_path / "out").mkdir()
    for _ in range(2):  # the second time over its own files
        module.save(tmp_path / "out" / "trained.onnx")
    assert structure(tmp_path / "out" / "trained.onnx") == structure(path)
    assert_agrees_with_onnxruntime(module, tmp_path / "out" / "trained.onnx", x=images)


class Reader(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.embed = nn.Embedding(9, 4)
        self.rnn = layer(4, 3, bidirectional=True, batch_first=True)
        self.norms = nn.Sequential(nn.LayerNorm(6), nn.Tanh(), nn.LayerNorm(6))

    def forward(self, ids):
        x = self.norms(self.rnn(self.embed(ids))[0])
        return (x.reshape(x.shape[0], -1) * 0.5)[:, ::5]


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_nodes_and_shape_arithmetic(layer, tmp_path):
    original = Reader(layer).eval()
    path = export(original, torch.randint(9, (1, 5)), tmp_path / "reader.onnx", opset_version=17)
    module = load_onnx(path)
    batch = torch.randint(9, (3, 5)), torch.randint(6, (3,))
    assert_agrees_with_onnxruntime(module, path, x=batch[0])
    twins, reference = Twins(module, F.cross_entropy, engine="reference"), Twins(original, F.cross_entropy)
    for _ in range(3):  # the two LayerNorms start equal, and the file holds them once
        torch.testing.assert_close(
            twins.step(*batch), reference.eager_step(*batch).detach(), rtol=1e-4, atol=1e-5
        )
    module.save(path)
    assert_agrees_with_onnxruntime(module, path, x=batch[0])

    for run in (twins.trainer, twins.trainer.run_by_pytorch):
        with pytest.raises(IndexError, match="out of range"):
            run(batch[0] + 9, batch[1])


def test_only_weights_become_parameters(tmp_path):
    text = """g (float[n, 2, 3] x) => (float[n, 2, 6] y) {
        a = BatchNormalization(x, scale, training, mean, variance)
        b = Mul(a, half)
        c = Add(b, mask)
        y = Resize(c, "", factors)
    }"""
    vectors = {name: [1, 2] for name in ("scale", "training", "mean", "variance")}
    path = parsed(text, tmp_path / "m.onnx", **vectors, half=0.5, mask=[0, 0, -np.inf], factors=[1, 1, 2])
    module = load_onnx(path)
    assert [name for name, _ in module.named_parameters()] == ["scale", "training_"]
    assert [name for name, _ in module.named_buffers()] == ["mean", "variance", "mask"]
    assert_agrees_with_onnxruntime(module, path, x=torch.randn(4, 2, 3))


class WithTables(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("places", torch.randn(9, 4))
        self.register_buffer("gain", torch.randn(4))

    def forward(self, x):
        return self.linear(x * self.gain + self.places[:3]) * torch.arange(4.0).cos()


def test_buffers_and_folded_tables_from_the_dynamo_exporter_do_not_train(tmp_path):
    module = load_onnx(export(WithTables().eval(), torch.randn(2, 3, 4), tmp_path / "m.onnx", dynamo=True))
    assert sorted(x.shape for x in module.parameters()) == [(4,), (4, 4)]


def test_training_mode_nodes_follow_the_module(tmp_path):
    text = """g (float[n, 2] x) => (float[n, 2] y) <float ratio = {0.5}, bool on = {1}> {
        a, next_mean, next_variance = BatchNormalization<training_mode = 1>(x, scale, bias, mean, variance)
        y = Dropout(a, ratio, on)
    }"""
    module = load_onnx(
        parsed(text, tmp_path / "m.onnx", scale=[1, 1], bias=[0, 0], mean=[0, 0], variance=[1, 1])
    )
    x = torch.randn(200, 2) + 3
    torch.testing.assert_close(module.eval()(x), x, rtol=1e-4, atol=0)
    assert 0.4 < (module.train()(x) == 0).float().mean() < 0.6
    torch.testing.assert_close(module.mean, 0.1 * x.mean(0))


@pytest.mark.parametrize("dtype", ["float", "int32"])
def test_a_model_with_random_ops_may_call_its_own_tensors_seed(dtype, tmp_path):
    text = f"""g ({dtype}[2] seed) => (float[2] y, float[2] noise) {{
        x = Cast<to = 1>(seed)
        y = Mul(x, seed_)
        noise = RandomUniformLike(y)
    }}"""
    module = load_onnx(parsed(text, tmp_path / "m.onnx", seed_=[2, 3]))
    seed = torch.tensor([5, 7], dtype=getattr(torch, dtype))
    (y, noise), (_, other_noise) = module(seed=seed), module(seed)
    assert y.tolist() == [10, 21]
    assert not torch.equal(noise, other_noise)


def test_local_functions_run_and_are_kept(tmp_path):
    text = """g (float[n, 2] x) => (float[n, 2] y) { y = local.Scaled(x, w) }
        <domain: "local", opset_import: ["": 17]> Scaled (a, b) => (c) { c = Mul(a, b) }"""
    module = load_onnx(parsed(text, tmp_path / "m.onnx", w=[2, 3]))
    assert module(torch.ones(1, 2)).tolist() == [[2, 3]]
    module.save(tmp_path / "saved.onnx")
    assert onnx.load(tmp_path / "saved.onnx") == onnx.load(tmp_path / "m.onnx")


@pytest.fixture
def mlp_file(tmp_path):
    return export(mlp(), labelled()[0], tmp_path / "mlp.onnx", opset_version=17)


def test_the_module_copies_and_pickles(mlp_file):
    module, x, file = load_onnx(mlp_file), labelled()[0], io.BytesIO()
    expected = module(x)
    torch.save(module, file)
    for clone in (copy.deepcopy(module), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert torch.equal(clone(x), expected)


def test_wrong_inputs_are_named(mlp_file):
    module = load_onnx(mlp_file)
    with pytest.raises(TypeError, match=r"takes \['x'\]"):
        module(y=torch.ones(1, 5))
    for bad in (torch.ones(1, 4), torch.ones(1, 5).double()):
        with pytest.raises(ValueError, match=r"'x' must be torch.float32 \['batch', 5\]"):
            module(bad)


@pytest.mark.parametrize("damage", [lambda data: data[:200], lambda data: b"", lambda data: b"not a model"])
def test_a_damaged_file_is_refused(damage, mlp_file):
    mlp_file.write_bytes(damage(mlp_file.read_bytes()))
    with pytest.raises(ValueError, match=r"mlp\.onnx is not a valid ONNX model"):
        load_onnx(mlp_file)


@pytest.mark.parametrize("fault", ["parent", "absolute", "link", "missing", "short"])
def test_bad_external_data_is_refused(fault, mlp_file, tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    onnx.save(
        onnx.load(mlp_file), folder / "m.onnx", save_as_external_data=True, location="data", size_threshold=0
    )
    load_onnx(folder / "m.onnx")
    outside = (folder / "data").rename(tmp_path / "data")
    if fault == "link":
        (folder / "data").symlink_to(outside)
    if fault == "short":
        (folder / "data").write_bytes(outside.read_bytes()[:-8])
    model = onnx.load(folder / "m.onnx", load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = {"parent": "../data", "absolute": str(outside)}.get(fault, "data")
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ValueError, match="data"):
        load_onnx(folder / "m.onnx")


def test_unsupported_ops_are_all_listed(tmp_path):
    text = "g (float[2, 2] x) => (int64[0, n] y) { a = Det(x)\n y = NonZero(a) }"
    with pytest.raises(UnsupportedError, match="Det, NonZero"):
        load_onnx(parsed(text, tmp_path / "m.onnx"))


def test_a_file_cannot_use_our_own_domain(tmp_path):
    text = "g (float[2] x) => (float[2] y) { y = nnf_trainer.Call(x) }"
    with pytest.raises(UnsupportedError, match=r"nnf_trainer\.Call"):
        load_onnx(parsed(text, tmp_path / "m.onnx"))


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.scale, self.power = nn.Parameter(torch.tensor(2.0)), nn.Parameter(torch.tensor([1.5]))
        self.register_buffer("shift", torch.tensor(0.3))

    def forward(self, x):
        return super().forward(x).abs().pow(self.power) * self.scale * 0.7 + self.shift


def test_scalars_and_exponents_that_were_parameters_train(tmp_path):
    original, x, y = Scaled().eval(), *labelled(features=4)
    with warnings.catch_warnings(action="error"):
        module = load_onnx(export(original, x, tmp_path / "m.onnx", dynamo=True))
    Twins(module, F.cross_entropy, engine="reference").step(x, y)
    reference = Twins(original, F.cross_entropy)
    reference.eager_step(x, y)
    torch.testing.assert_close(dict(module.named_parameters()), dict(reference.twin.named_parameters()))

    with pytest.warns(UserWarning, match="whether scale, power, shift were parameters or buffers"):
        module = load_onnx(export(original, x, tmp_path / "m.onnx"))
    assert [name for name, x in module.named_parameters() if x.requires_grad] == ["weight", "bias"]
    module.scale.requires_grad_()
    module(x).sum().backward()
    assert module.scale.grad != 0


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(4, 4))

    def forward(self, x):
        return F.linear(x + self.table[x.argmax(-1)], self.table)


class Tempered(Scaled):
    def forward(self, x):
        return F.linear(x, self.weight, self.bias) * self.scale.exp()


def normed_convolution():
    model = nn.Sequential(nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3))
    model(torch.randn(5, 3, 4))
    return model


def dynamo(*case):
    return pytest.param(True, *case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("is_dynamo", "make", "cause"),
    [
        (False, lambda: nn.Sequential(*[nn.Linear(4, 4), nn.Tanh()] * 2), "equal weights .* train apart"),
        (False, Tied, "and table train apart"),
        (False, normed_convolution, "such as a BatchNorm's"),
        (False, lambda: mlp(4, 4, 4), None),
        dynamo(
            lambda: nn.Sequential(nn.LayerNorm(4), nn.Tanh(), nn.LayerNorm(4)),
            r"merged 2\.weight, 2\.bias",
        ),
        dynamo(Tied, "table became several tensors"),
        dynamo(Tempered, "computed from scale"),
        dynamo(normed_convolution, r"1\.weight, 1\.bias"),
        dynamo(lambda: mlp(4, 4, 4), None),
    ],
)
def test_weights_that_the_exporter_changed_are_named(is_dynamo, make, cause, tmp_path):
    """The advice in the warning gives a file with the module's own weights."""
    original, x = make().eval(), torch.randn(2, 3, 4)
    with pytest.warns(UserWarning, match=cause) if cause else warnings.catch_warnings(action="error"):
        load_onnx(export(original, x, tmp_path / "m.onnx", dynamo=is_dynamo))
    if cause and make is not Tempered:
        advice = {"optimize": False} if is_dynamo else {"do_constant_folding": False}
        with warnings.catch_warnings(action="error"):
            module = load_onnx(export(original, x, tmp_path / "m.onnx", dynamo=is_dynamo, **advice))
        assert dict(module.named_parameters()).keys() == dict(original.named_parameters()).keys()


@pytest.mark.parametrize(
    ("size", "node", "cause"),
    [
        ("h", "Conv<strides = [0, 1]>(x, k)", "strides of Conv 'y' must be positive"),
        ("h", "Conv<dilations = [1, -1]>(x, k)", "dilations"),
        ("h", "Conv<group = 0>(x, k)", "group"),
        ("h", "Conv<pads = [1]>(x, k)", "pads"),
        ("h", "MaxPool<kernel_shape = [2, 0]>(x)", "kernel_shape"),
        ("h", "Transpose<perm = [0, 1, 2, 7]>(x)", "perm"),
        ("h", "Softmax<axis = 9>(x)", "axis"),
        ("h", 'Conv<auto_pad = "SAME_UPPEQ">(x, k)', "auto_pad"),
        ("4", "Conv<group = 2>(x, k)", "Conv"),
        ("4", "Add(x, k)", "Add"),
    ],
)
def test_a_damaged_node_fails_as_the_file_is_loaded(size, node, cause, tmp_path):
    text = f"g (float[1, 1, {size}, {size}] x) => (float[a, b, c, d] y) {{ y = {node} }}"
    with pytest.raises(ValueError, match=f"(?s)not a valid ONNX model.*{cause}"):
        load_onnx(parsed(text, tmp_path / "m.onnx", k=np.ones((1, 1, 3, 3))))


@pytest.mark.parametrize("trials", [60, pytest.param(1500, marks=pytest.mark.slow)])
def test_a_file_with_a_changed_byte_is_refused_at_once_or_runs(trials, tmp_path):
    model = nn.Sequential(
        nn.Conv2d(1, 2, 2, 2), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(2, 2), nn.Softmax(1)
    )
    path, choose = tmp_path / "m.onnx", random.Random(0)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (torch.ones(1, 1, 4, 4),), path, dynamo=False)
        whole, refused = path.read_bytes(), 0
        for _ in range(trials):
            data = bytearray(whole)
            data[choose.randrange(len(data))] = choose.choice([0, 1, 3, 7, 100, 255])
            path.write_bytes(data)
            try:
                module = load_onnx(path)
            except (ValueError, UnsupportedError):
                refused += 1
                continue
            declared = [x[1:] for x in module._inputs]
            module(*(torch.ones([4 if n == "?" else n for n in sizes], dtype=x) for x, sizes in declared))
    assert 0 < refused < trials


def with_external_data(source, path):
    onnx.save(onnx.load(source), path, save_as_external_data=True, location="first", size_threshold=0)
    return load_onnx(path)


def test_saving_keeps_permissions_and_links(mlp_file, tmp_path):
    module, link = with_external_data(mlp_file, tmp_path / "m.onnx"), tmp_path / "latest.onnx"
    link.symlink_to("mlp.onnx")
    mlp_file.chmod(0o640)
    module.save(link)
    assert link.is_symlink() and load_onnx(link).state_dict().keys() == module.state_dict().keys()
    assert [x.stat().st_mode & 0o777 for x in (mlp_file, tmp_path / "mlp.onnx.data")] == [0o640] * 2


def test_a_workdir_spares_the_users_own_model(mlp_file, tmp_path):
    def train():
        Trainer(mlp(), F.cross_entropy, engine="reference", workdir=tmp_path, strict=True)(*labelled())

    train(), train()
    before = mlp_file.replace(tmp_path / "model.onnx").read_bytes()
    with pytest.raises(FileExistsError, match="workdir"):
        train()
    assert (tmp_path / "model.onnx").read_bytes() == before


def test_saving_spares_the_data_of_another_model(mlp_file, tmp_path):
    module = with_external_data(mlp_file, tmp_path / "m.onnx")
    module.save(tmp_path / "last.onnx")
    best, weights = (
        (tmp_path / "last.onnx").rename(tmp_path / "best.onnx"),
        copy.deepcopy(module.state_dict()),
    )
    for _ in range(2):
        next(module.parameters()).data.add_(1)
        module.save(tmp_path / "last.onnx")
    torch.testing.assert_close(load_onnx(best).state_dict(), weights)
    torch.testing.assert_close(load_onnx(tmp_path / "last.onnx").state_dict(), module.state_dict())
    assert len(list(tmp_path.glob("last.onnx*.data"))) == 2


@pytest.mark.slow
def test_the_published_minilm_model(tmp_path):
    path = pytest.importorskip("huggingface_hub").hf_hub_download(
        "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"
    )
    module = load_onnx(path)
    ids = torch.randint(1000, 2000, (2, 7))
    batch = {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids).triu(),
        "token_type_ids": torch.zeros_like(ids),
    }
    assert_agrees_with_onnxruntime(module, path, **batch)

    twins, target = Twins(module, lambda y, target: F.mse_loss(y.mean(1), target)), torch.randn(2, 384)
    losses = [twins.step(target, **batch) for _ in range(3)]
    assert losses[2] < losses[1] < losses[0]
    module.save(tmp_path / "tuned.onnx")
    assert structure(tmp_path / "tuned.onnx") == structure(path)
    assert_agrees_with_onnxruntime(module, tmp_path / "tuned.onnx", **batch)
