"""A training step, exported as a C library and driven by a program that links with libm alone."""

import ctypes
import json
import resource
import shutil
import struct
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import labelled, mlp
from torch import nn

from benchmarks.workloads import WORKLOADS
from nnf_trainer import Trainer, UnsupportedError

safetensors = pytest.importorskip("safetensors.torch")
pytestmark = pytest.mark.skipif(not all(map(shutil.which, ("make", "cc", "c++"))), reason="needs make and cc")
OK, UNKNOWN_TENSOR, BAD_FILE = 0, 3, 5


def shell(folder, *command):
    done = subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def train_in_c(name, folder, arch=(), flags=(), cc=("cc",), runner=()):
    workload = WORKLOADS[name]()
    model, optimizer, steps = workload.model, workload.optimizer, 6
    batches = [(torch.randn(5, 1, 28, 28), torch.randint(10, (5,))) for _ in range(steps)]
    Trainer(model, workload.loss, optimizer=optimizer).export(folder, *batches[0], format="c")
    shell(folder, "make", f"CXXFLAGS={' '.join(flags)}", *arch)
    program = Path(__file__).with_name("train_exported.c")
    warnings = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"]
    shell(folder, *cc, *warnings, *flags, "-I.", program, "libnnf_model.a", "-lm", "-o", "train")

    expected = []
    with (folder / "batches.bin").open("wb") as file:
        for step, (images, labels) in enumerate(batches):
            optimizer.param_groups[0]["lr"] = rate = 0.05 / (step + 1)
            file.write(struct.pack("d", rate) + images.numpy().tobytes() + labels.numpy().tobytes())
            optimizer.zero_grad()
            expected.append(workload.loss(model(images), labels))
            expected[-1].backward()
            optimizer.step()
    losses = shell(folder, *runner, "./train", 5, 784, 10, steps, next(iter(model.state_dict()))).split()
    assert list(map(float, losses)) == pytest.approx([x.item() for x in expected], rel=1e-5)
    trained = safetensors.load_file(folder / "trained.safetensors")
    weights = {key: x for key, x in trained.items() if not key.startswith("optimizer.")}
    torch.testing.assert_close(weights, dict(model.state_dict()))
    scores = torch.frombuffer(bytearray((folder / "predictions.bin").read_bytes()), dtype=torch.float32)
    torch.testing.assert_close(scores.view(5, 10), model(images).detach())


@pytest.mark.parametrize("name", ["mlp_b5", "lenet"])
def test_a_c_program_trains_to_the_same_weights(name, tmp_path):
    train_in_c(name, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lenet", "lstm_small"])
def test_it_is_clean_under_sanitizers_on_a_plain_processor(name, tmp_path):
    train_in_c(name, tmp_path, ["ARCH="], ["-fsanitize=address", "-O1"])


@pytest.mark.slow
@pytest.mark.skipif(
    not all(map(shutil.which, ("aarch64-linux-gnu-g++", "qemu-aarch64"))),
    reason="needs Debian's g++-aarch64-linux-gnu and qemu-user",
)
@pytest.mark.parametrize(("name", "tiles"), [("lenet", "DEFAULT"), ("lstm_small", "AVX2")])
def test_it_matches_when_cross_compiled_for_arm(name, tiles, tmp_path, monkeypatch):
    """With tiles of NEON's own width, and with those that an x86 host exports."""
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: tiles)
    arch = ["CXX=aarch64-linux-gnu-g++", "ARCH=-mcpu=cortex-a76"]
    train_in_c(name, tmp_path, arch, cc=["aarch64-linux-gnu-gcc", "-static"], runner=["qemu-aarch64"])


class Oddly(nn.Module):
    """Has dropout, statistics, a plain tensor for each mode, and a name that C and JSON must escape."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict(
            {'é层😀"\\*/??/\n\t': nn.Linear(5, 3), "norm": nn.BatchNorm1d(3), "drop": nn.Dropout()}
        )
        self.scales = torch.full((3,), 0.5), torch.arange(3.0)

    def forward(self, x):
        for layer in self.layers.values():
            x = layer(x)
        return x * self.scales[self.training]


class Library:
    def __init__(self, folder, module, optimizer, batch, weights="weights.safetensors"):
        self.module, self.batch, self.folder = module, batch, folder
        Trainer(module, F.cross_entropy, optimizer=optimizer).export(folder, *batch, format="c")
        shell(folder, "make")
        shell(folder, "cc", "-shared", "model.o", "step.o", "predict.o", "-lm", "-o", "model.so")
        self.functions, self.model = ctypes.CDLL(str(folder / "model.so")), ctypes.c_void_p()
        assert self.functions.nnf_create(bytes(folder / weights), ctypes.byref(self.model)) == OK

    def read(self, name, like):
        tensor = torch.empty_like(like)
        address, size = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes)
        status = self.functions.nnf_read_tensor(self.model, name.encode(), address, size)
        return tensor if status == OK else status

    def load(self, data):
        (self.folder / "given").write_bytes(data)
        return self("load", self.folder / "given")

    def __call__(self, name, *arguments):
        raw = [bytes(x) if isinstance(x, Path) else ctypes.c_void_p(x.data_ptr()) for x in arguments]
        return getattr(self.functions, f"nnf_{name}")(self.model, *raw)

    def saved(self):
        assert self("save", self.folder / "saved") == OK
        return (self.folder / "saved").read_bytes()


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    module = Oddly()
    optimizer = torch.optim.Adam(module.parameters(), lr=0)
    library = Library(tmp_path_factory.mktemp("library"), module, optimizer, labelled(16))
    yield library
    library("destroy")


def test_fused_attention_trains_in_c(tmp_path):
    layer = nn.TransformerEncoderLayer(8, 2, 8, dropout=0, batch_first=True)
    module, batch = (
        nn.Sequential(layer, nn.Flatten(), nn.Linear(400, 3)),
        (torch.randn(2, 50, 8), torch.arange(2)),
    )
    optimizer, loss = torch.optim.SGD(module.parameters(), 0.1), torch.zeros(())
    library = Library(tmp_path, module, optimizer, batch)
    assert "attention::attend" in (tmp_path / "step.cpp").read_text()
    assert library("step", *batch, loss) == OK
    F.cross_entropy(module(batch[0]), batch[1]).backward()
    optimizer.step()
    weights = module.state_dict()
    torch.testing.assert_close({name: library.read(name, x) for name, x in weights.items()}, dict(weights))
    library("destroy")


def test_steps_draw_anew_and_predict_is_in_eval_mode(library):
    assert all(module.training for module in library.module.modules())
    losses, scores = torch.zeros(3), torch.zeros(16, 3)
    for loss in losses:
        assert library("step", *library.batch, loss) == OK
    assert len(losses.unique()) == 3
    before = library.saved()
    assert library("predict", library.batch[0], scores) == OK
    assert library.saved() == before
    fresh = Oddly().eval()
    assert not fresh.load_state_dict(safetensors.load(before), strict=False).missing_keys
    assert fresh.layers.norm.num_batches_tracked == 3
    torch.testing.assert_close(scores, fresh(library.batch[0]).detach())


def test_it_loads_a_state_dict_that_python_saved(library, tmp_path):
    weights = Oddly().state_dict()
    safetensors.save_file(weights, tmp_path / "weights", metadata={"note": '{"[\\'})
    assert library("load", tmp_path / "weights") == OK
    loaded = safetensors.load(library.saved())
    torch.testing.assert_close({key: loaded[key] for key in weights}, dict(weights), rtol=0, atol=0)


def test_a_file_that_does_not_fit_changes_nothing(library, tmp_path):
    before, weights = library.saved(), Oddly().state_dict()
    whole, key = safetensors.save(weights), "layers.norm.bias"
    files = [whole[:size] for size in range(0, len(whole), 7)]
    files += [
        safetensors.save({**weights, key: x}) for x in (torch.ones(4), torch.ones(3, 1), torch.ones(3).int())
    ]
    files += [
        safetensors.save({name: x for name, x in weights.items() if name != key}),
        b"\xff" * 8 + whole[8:],
    ]
    for data in files:
        (tmp_path / "bad").write_bytes(data)
        assert library("load", tmp_path / "bad") == BAD_FILE
    assert library.saved() == before


def rewritten(data, write):
    """A safetensors file, with its header as `write` spells it."""
    end = 8 + int.from_bytes(data[:8], "little")
    header = write(json.loads(data[8:end])).encode()
    return len(header).to_bytes(8, "little") + header + data[end:]


WRITERS = {
    "null metadata": lambda header: json.dumps({"__metadata__": None, **header}, ensure_ascii=False),
    "null metadata at the end": lambda header: json.dumps({**header, "__metadata__": None}),
    "rich metadata": lambda header: json.dumps(
        {"__metadata__": {"a": [1, {"]": -2e9}], "b": True}, **header}
    ),
    "other fields": lambda header: json.dumps({k: {"crc": 7, "x": None, **v} for k, v in header.items()}),
    "indented and sorted": lambda header: "\n" + json.dumps(header, indent="\t", sort_keys=True) + "\r\n",
    "other escapes": lambda header: json.dumps(header).replace("/", r"\/").replace("u00e9", "u00E9"),
    "padded with zeros": lambda header: json.dumps(header) + "\0" * 3,
}


@pytest.mark.parametrize("writer", WRITERS)
def test_it_loads_a_header_however_it_is_spelled(library, writer):
    weights = Oddly().state_dict()
    weights["layers.norm.bias"].normal_()
    data = safetensors.save({**weights, "unused": torch.ones(0)})
    assert library.load(rewritten(data, WRITERS[writer])) == OK
    loaded = safetensors.load(library.saved())
    torch.testing.assert_close({key: loaded[key] for key in weights}, dict(weights), rtol=0, atol=0)


def test_a_header_that_is_cut_short_changes_nothing(library):
    before, data = library.saved(), safetensors.save(Oddly().state_dict())
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    text = WRITERS["null metadata at the end"](header)
    for length in range(len(text) - 1):
        for ending in ("", "}") if length < text.rindex("]") else ("",):
            assert library.load(rewritten(data, lambda _, cut=text[:length] + ending: cut)) == BAD_FILE
    assert library.saved() == before


def train_eagerly(model, optimizer, batch, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        F.cross_entropy(model(batch[0]), batch[1]).backward()
        optimizer.step()


class Awkward(nn.Module):
    """Has tied weights, and names that mean something to the file format, to C or to the generated source."""

    BUFFERS = ("a\0b", "a", "c\0d", "arena", "scratch", "memory", "dtype", "@FUNCTIONS@", "%s{}", "n" * 300)

    def __init__(self):
        super().__init__()
        self.register_parameter("__metadata__", nn.Parameter(torch.randn(5)))
        self.second = nn.Linear(5, 5, bias=False)
        self.first = nn.Linear(5, 5, bias=False)
        self.first.weight = self.second.weight
        for name in self.BUFFERS:
            self.register_buffer(name, torch.randn(5) / 4)

    def forward(self, x):
        x = self.second(x * self.get_parameter("__metadata__"))
        return self.first(x + sum(map(self.get_buffer, self.BUFFERS)))


def test_any_name_is_trained_saved_and_loaded(tmp_path):
    model, batch = Awkward(), labelled()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    library = Library(tmp_path, model, optimizer, batch)
    assert [library("step", *batch, torch.zeros(())) for _ in range(2)] == [OK, OK]
    train_eagerly(model, optimizer, batch, 2)
    state = {name: x.detach() for name, x in (*model.named_parameters(), *model.named_buffers())}
    saved = safetensors.load(library.saved())
    saved["__metadata__"] = saved.pop("__metadata__.")
    torch.testing.assert_close({name: saved[name] for name in state}, state)
    for name in (name for name in state if "\0" not in name):
        torch.testing.assert_close(library.read(name, state[name]), state[name])
    assert library.read("c", torch.ones(5)) == UNKNOWN_TENSOR

    # As `save_model` writes tied weights, and as a writer that reserves no name would.
    other = {name: torch.randn_like(x) for name, x in state.items()}
    keys = {"second.weight": "first.weight", "__metadata__": "__metadata__."}
    tied = safetensors.save({keys.get(k, k): x for k, x in other.items()}, {"second.weight": "first.weight"})
    assert library.load(tied) == OK
    assert all(torch.equal(library.read(name, other[name]), other[name]) for name in keys)
    data = safetensors.save({name.replace("__metadata__", "renamed"): x for name, x in state.items()})
    assert library.load(rewritten(data, lambda x: json.dumps(x).replace("renamed", "__metadata__"))) == OK
    assert torch.equal(library.read("__metadata__", state["__metadata__"]), state["__metadata__"])
    library("destroy")


def test_training_goes_on_from_a_file_that_release_0_1_0_saved(tmp_path):
    """Its C library made three steps of this model, on this batch. The dropout is there to need a seed."""
    model = nn.Sequential(nn.Linear(4, 3, bias=False), nn.BatchNorm1d(3), nn.Dropout(1e-9), nn.Linear(3, 2))
    for i, weight in enumerate(model.parameters()):
        weight.data.copy_(torch.arange(weight.numel()).add(i + 1).sin().view_as(weight))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    batch = torch.arange(24.0).square().cos().view(6, 4), torch.arange(6) % 2
    stored = Path(__file__).with_name("saved_by_0_1_0.safetensors")
    library = Library(tmp_path, model, optimizer, batch, stored)
    assert [library("step", *batch, torch.zeros(())) for _ in range(3)] == [OK] * 3
    train_eagerly(model, optimizer, batch, 6)
    before, after = safetensors.load_file(stored), safetensors.load(library.saved())
    torch.testing.assert_close({name: after[name] for name in model.state_dict()}, dict(model.state_dict()))
    assert after.keys() == before.keys()
    assert torch.equal(after["seed"], before["seed"] + 3)
    library("destroy")


def test_ops_that_need_torch_are_listed(tmp_path):
    trainer = Trainer(mlp(), lambda y, _: (y.lgamma() + y.erfinv()).sum())
    with pytest.raises(UnsupportedError, match=r"erfinv.*lgamma"):
        trainer.export(tmp_path / "library", *labelled(), format="c")
    assert not list(tmp_path.iterdir())


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def export_linear(folder, width=64):
    Trainer(nn.Linear(width, width), F.mse_loss).export(folder, *torch.randn(2, 2, width), format="c")


def test_an_export_that_runs_out_of_room_changes_nothing(tmp_path):
    export_linear(tmp_path / "old")
    before, limits = files_in(tmp_path / "old"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        for folder in ("old", "new/nested"):
            with pytest.raises(OSError, match="too large"):
                export_linear(tmp_path / folder, 256)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files_in(tmp_path / "old") == before and not (tmp_path / "new").exists()


def test_an_export_replaces_only_what_an_export_wrote(tmp_path):
    def assert_refused(name):
        (tmp_path / name).write_text("mine")
        before = files_in(tmp_path)
        with pytest.raises(FileExistsError, match=name):
            export_linear(tmp_path)
        assert files_in(tmp_path) == before
        (tmp_path / name).unlink()

    (tmp_path / "main.c").write_text("mine")
    assert_refused("Makefile")
    export_linear(tmp_path)
    assert_refused("weights.safetensors")  # as if trained in place
    (tmp_path / "step.cpp").chmod(0o600)
    export_linear(tmp_path, 5)
    (tmp_path / "nnf_model.sha256").unlink()  # as release 0.1 left its folders
    export_linear(tmp_path, 7)
    assert safetensors.load_file(tmp_path / "weights.safetensors")["bias"].shape == (7,)
    assert (tmp_path / "step.cpp").stat().st_mode & 0o777 == 0o600 and (tmp_path / "main.c").exists()


def test_nnf_save_keeps_permissions_links_and_other_files(library, tmp_path):
    (tmp_path / "private").touch(0o600)
    (tmp_path / "latest").symlink_to("private")
    (tmp_path / "next").symlink_to(tmp_path / "absent")
    others = {"latest.partial": b"mine", ".nnf_trainer.0": b"mine"}
    for name, data in others.items():
        (tmp_path / name).write_bytes(data)
    assert library("save", tmp_path / "latest") == library("save", tmp_path / "next") == OK
    assert library("save", tmp_path) != OK
    assert files_in(tmp_path) == others | dict.fromkeys(
        ["private", "latest", "next", "absent"], library.saved()
    )
    assert (tmp_path / "latest").is_symlink() and (tmp_path / "private").stat().st_mode & 0o777 == 0o600


def test_a_callable_predicts_in_eval_mode_and_its_weights_load_by_name(tmp_path):
    model, (x, y) = nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3), nn.Dropout()), labelled(16)
    library = Library(tmp_path, lambda x: model(x), torch.optim.Adam(model.parameters()), (x, y))
    scores = torch.empty(16, 3)
    assert library("step", x, y, torch.empty(())) == library("predict", x, scores) == OK and model.training
    saved = safetensors.load(library.saved())
    assert not model.load_state_dict(saved, strict=False).missing_keys
    torch.testing.assert_close(scores, model.eval()(x).detach())

    # Release 0.1 numbered them in the order of their first use.
    order = ["0.weight", "0.bias", "1.num_batches_tracked", "1.running_mean", "1.running_var"]
    order += ["1.weight", "1.bias"]
    numbered = {f"captured_{i}": saved[name] + 1 for i, name in enumerate(order)}
    assert library.load(safetensors.save(numbered)) == OK
    assert all(torch.equal(library.read(name, saved[name]), saved[name] + 1) for name in order)
