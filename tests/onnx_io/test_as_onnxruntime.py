"""Old opsets, and corners that the specification leaves to the runtime, against onnxruntime."""

import itertools
import math

import numpy as np
import onnx
import pytest
import torch
from helpers import Twins
from onnx import helper, numpy_helper

from nnf_trainer import Trainer, load_onnx
from nnf_trainer.onnx_io.element_types import to_proto, value_info

onnxruntime = pytest.importorskip("onnxruntime")
ENGINES = pytest.mark.parametrize("engine", ["native", "reference"])


def saved(path, nodes, inputs, opset, **initializers):
    """A file whose outputs are all those of the nodes."""
    graph = helper.make_graph(
        nodes,
        "g",
        [value_info(name, x.shape, x.dtype) for name, x in inputs.items()],
        [],
        [to_proto(x, name) for name, x in initializers.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)
    for info in onnx.shape_inference.infer_shapes(model).graph.value_info:
        unknown_sizes = [None] * len(info.type.tensor_type.shape.dim)
        model.graph.output.append(
            helper.make_tensor_value_info(info.name, onnx.TensorProto.FLOAT, unknown_sizes)
        )
    assert len(model.graph.output) == sum(len(node.output) for node in nodes)
    onnx.save(model, path)
    return path


def by_onnxruntime(path, inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return [torch.from_numpy(y) for y in session.run(None, {name: x.numpy() for name, x in inputs.items()})]


def compiled(path, inputs, engine):
    module = load_onnx(path)
    module.unused = torch.nn.Parameter(torch.ones(1))  # a Trainer needs one
    results = Trainer(module, engine=engine, strict=True).predict(*inputs.values())
    return list(results) if isinstance(results, tuple) else [results]


@ENGINES
def test_resizing_by_a_fifth_takes_every_fifth(engine, tmp_path):
    attributes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    nodes, inputs = (
        [helper.make_node("Resize", ["x", "", "by"], ["y"], **attributes)],
        {"x": torch.arange(20.0)},
    )
    path = saved(tmp_path / "m.onnx", nodes, inputs, 19, by=torch.tensor([0.2]))
    assert compiled(path, inputs, engine)[0].tolist() == [0, 5, 10, 15]


@pytest.mark.parametrize(
    "coordinates",
    ["half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "align_corners", "asymmetric"],
)
@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
def test_nearest_indices_are_onnxruntimes(coordinates, rounding, tmp_path):
    if rounding.startswith("round") and not onnxruntime.__version__.startswith("1.19."):
        pytest.skip("we break near ties as the last onnxruntime-training does, and later versions differ")
    inputs = {f"x{size}": torch.arange(float(size)) for size in (4, 7, 20, 30)}
    scales = {f"by{s}": torch.tensor([s]) for s in (0.3, 0.4, 0.6, 0.7, 1.1, 1.2, 1.5, 2.0, 2.1, 10 / 3)}
    sizes = {f"to{n}": torch.tensor([n]) for n in (1, 3, 6, 9, 14, 22, 41)}
    attributes = {"coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
    nodes = [helper.make_node("Resize", [x, "", s], [x + s], **attributes) for x in inputs for s in scales]
    nodes += [
        helper.make_node("Resize", [x, "", "", n], [x + n], **attributes) for x in inputs for n in sizes
    ]
    path = saved(tmp_path / "m.onnx", nodes, inputs, 19, **scales, **sizes)
    for node, got, wanted in zip(nodes, load_onnx(path)(**inputs), by_onnxruntime(path, inputs), strict=True):
        assert got.tolist() == wanted.tolist(), node.output


@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_recurrent_ops_with_clip_and_an_empty_sequence(op, gates, tmp_path):
    inputs = {"x": torch.randn(6, 3, 2) * 3, "lengths": torch.tensor([6, 0, 2], dtype=torch.int32)}
    weights = {"w": torch.randn(2, gates * 4, 2), "r": torch.randn(2, gates * 4, 4)}
    weights |= {"b": torch.randn(2, gates * 8), "h": torch.randn(2, 3, 4)}
    if op == "LSTM":
        weights |= {"c": torch.randn(2, 3, 4) * 3, "p": torch.randn(2, 12)}
    names = ["x", "w", "r", "b", "lengths", *list(weights)[3:]]
    outputs = ["y", "last_h", "last_c"] if op == "LSTM" else ["y", "last_h"]
    node = helper.make_node(op, names, outputs, hidden_size=4, direction="bidirectional", clip=0.5)
    path = saved(tmp_path / "m.onnx", [node], inputs, 17, **weights)

    def expected(given):
        results = by_onnxruntime(path, given)
        if op == "RNN":  # which onnxruntime leaves undefined for an empty sequence
            results[1][:, given["lengths"] == 0] = 0
        return results

    for engine in ("native", "reference") if op == "LSTM" else ("reference",):
        torch.testing.assert_close(compiled(path, inputs, engine), expected(inputs))
    with pytest.raises(ValueError, match="length is out of range"):
        load_onnx(path)(inputs["x"], inputs["lengths"] + 1)

    for length in (0, 6):
        given = {**inputs, "lengths": torch.full((3,), length, dtype=torch.int32)}
        torch.testing.assert_close(list(load_onnx(path)(**given)), expected(given))


@ENGINES
def test_nan_and_infinity_in_pointwise_ops(engine, tmp_path):
    inputs = {"x": torch.tensor([math.nan, math.inf, -math.inf, 0, -2, 3, 89, -89, math.pi / 4])}
    names = ["Sign", "Abs", "Ceil", "Round", "Reciprocal", "Relu", "LeakyRelu", "Softsign", "Sinh", "Cosh"]
    path = saved(tmp_path / "m.onnx", [helper.make_node(op, ["x"], [op]) for op in names], inputs, 17)
    got = dict(zip(names, compiled(path, inputs, engine)))
    assert got["Sign"][0].isnan()
    wanted = dict(zip(names, by_onnxruntime(path, inputs)))
    wanted |= {"Sinh": inputs["x"].double().sinh().float(), "Cosh": inputs["x"].double().cosh().float()}
    torch.testing.assert_close(got, wanted, equal_nan=True)


def old_nodes(opset):
    """Ops on the image `a`, in the form that they had at `opset`, and the constants that they read."""
    make, ints = helper.make_node, torch.tensor
    nodes = [
        make("Clip", ["a"], ["clip"], min=-0.5, max=0.25),
        make("Clip", ["a"], ["clip_below"], min=0.0),
        make("Pad", ["a"], ["pad"], pads=[0, 0, 1, 0, 0, 0, 0, 2], value=1.5),
        make("Pad", ["a"], ["reflect"], pads=[0, 0, 1, 0, 0, 0, 0, 2], mode="reflect"),
        make("Softmax", ["a"], ["softmax"], axis=2),
        make("MaxPool", ["a"], ["max"], kernel_shape=[2, 2]),
        make("AveragePool", ["a"], ["average"], kernel_shape=[3, 3], pads=[1, 1, 1, 1]),
        make("ReduceMean", ["a"], ["mean"], axes=[1]),
        make("Dropout", ["a"], ["dropout"], ratio=0.3),
        make("BatchNormalization", ["a", "gain", "gain", "variance", "variance"], ["norm"]),
        make("Flatten", ["a"], ["flat"]),
        make("Gemm", ["flat", "matrix", "gain"], ["gemm"], transB=1),
        make("Split", ["a"], ["left", "right"], axis=3, split=[1, 4]),
    ]
    constants = {"gain": torch.randn(2), "variance": torch.rand(2) + 1, "matrix": torch.randn(2, 40) / 20}
    if opset < 10:
        nodes.append(make("Slice", ["a"], ["slice"], starts=[1], ends=[-1], axes=[3]))
    else:
        nodes.append(make("Slice", ["a", "start", "end"], ["slice"]))
        constants |= {"start": ints([1]), "end": ints([2])}
    if opset >= 9:
        nodes.append(make("Scatter", ["gain", "place", "update"], ["scatter"]))
        constants |= {"place": ints([1]), "update": torch.ones(1)}
    for mode, scale in itertools.product(
        ["nearest", "linear"], [1.5, 2.0, 3.0, 0.6][: 4 if opset == 10 else 3]
    ):
        name, scales = f"{mode}_{scale}", [1.0, 1.0, scale, scale]
        if opset < 9:
            nodes.append(make("Upsample", ["a"], [name], mode=mode, scales=scales))
        else:
            nodes.append(make("Upsample" if opset == 9 else "Resize", ["a", f"by_{name}"], [name], mode=mode))
            constants[f"by_{name}"] = torch.tensor(scales)
    return nodes, constants


@pytest.mark.parametrize("opset", [7, 8, 9, 10])
def test_old_opsets_load_train_and_save(opset, tmp_path):
    nodes, constants = old_nodes(opset)
    nodes = [helper.make_node("Conv", ["x", "w"], ["a"], pads=[1, 1, 1, 1]), *nodes]
    inputs = {"x": torch.randn(2, 3, 4, 5)}
    path = saved(tmp_path / "m.onnx", nodes, inputs, opset, w=torch.randn(2, 3, 3, 3) / 5, **constants)
    module = load_onnx(path)
    assert not [name for name, _ in module.named_parameters() if name.startswith("by_")]
    torch.testing.assert_close(list(module(**inputs)), by_onnxruntime(path, inputs))

    before = module.w.detach().clone()
    engine = "native" if opset == 9 else "reference"
    Twins(module, lambda ys, _: sum(y.sin().mean() for y in ys), engine=engine).train(inputs["x"], None)
    assert not torch.equal(module.w, before)
    module.save(path)
    assert onnx.load(path).opset_import[0].version == opset
    torch.testing.assert_close(list(module(**inputs)), by_onnxruntime(path, inputs))


def test_an_old_file_that_lists_its_weights_as_inputs_and_has_a_symbolic_batch(tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 3, opset_import: ["": 8]>
        g (float[n, 2] x, float[2] w) => (float[n, 2] y) {
            a = Mul(x, w)
            b = Clip<min = 0.0, max = 6.0>(a)
            y = Pad<pads = [0, -1, 0, 1], value = 9.0>(b)
        }""")
    model.graph.initializer.append(numpy_helper.from_array(np.float32([2, 3]), "w"))
    onnx.save(model, tmp_path / "m.onnx")
    x = torch.tensor([[1, -1], [1, 1], [1, 5]], dtype=torch.float32)
    assert load_onnx(tmp_path / "m.onnx")(x).tolist() == [[0, 9], [3, 9], [6, 9]]
