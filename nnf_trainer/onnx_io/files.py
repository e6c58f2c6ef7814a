"""Reads and writes ONNX files."""

import errno
import itertools
import os
from collections.abc import Container
from pathlib import Path

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import external_data_helper

from ..support.files import copy_permissions, replacing, resolved
from .importer import require_rules
from .opsets import STANDARD_DOMAINS, upgraded
from .validation import validate


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model, with the bodies of its own functions in place of calls to them."""
    return onnx.inliner.inline_local_functions(model) if model.functions else model


def read_model(path: Path) -> tuple[onnx.ModelProto, set[str]]:
    """A valid model that we can import, with all its data, and the names of its external initializers."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        # Only standard ops: through our own domain, a file could call any torch op.
        require_rules(inlined(model), STANDARD_DOMAINS)
        onnx.checker.check_model(path)  # which also refuses data outside the model's folder
        upgraded(inlined(model))  # only to refuse it early: the file is kept, and saved, at its own opset
        external = {x.name for x in model.graph.initializer if external_data_helper.uses_external_data(x)}
        onnx.load_external_data_for_model(model, os.fspath(path.parent))
        validate(inlined(model))
    except (DecodeError, ValueError, onnx.checker.ValidationError) as error:
        raise damaged(path, error) from error
    return model, external


def damaged(path: Path, cause: Exception) -> ValueError:
    return ValueError(f"{path} is not a valid ONNX model: {cause}")


def write_model(model: onnx.ModelProto, path: Path, external: Container[str] = ()) -> None:
    """Moves the `external` initializers to a file beside it. Old files stay until the new ones are whole."""
    target = resolved(path)
    outside = [x for x in model.graph.initializer if x.name in external and x.HasField("raw_data")]
    data = _data_file_for(target).name if outside else ""
    for tensor in outside:
        external_data_helper.set_external_data(tensor, data)
    with replacing(path) as new:
        onnx.save(model, new, format="protobuf")
        if data and target.is_file():
            copy_permissions(target, new.with_name(data))  # an old data file's own mode overrides this


def write_traced_model(model: onnx.ModelProto, path: Path) -> None:
    """Writes a trace into a workdir. The user did not choose the name, so only a trace is overwritten."""
    old = _model_at(path)
    is_a_trace = (old.producer_name, old.graph.name) == (model.producer_name, model.graph.name)
    if path.exists() and not is_a_trace:
        raise FileExistsError(errno.EEXIST, "the workdir has a model of yours. Choose another", str(path))
    write_model(model, path)


def _model_at(path: Path) -> onnx.ModelProto:
    """The model in a file, without its external data, or an empty model if none can be read."""
    try:
        return onnx.load(path, format="protobuf", load_external_data=False)
    except (OSError, DecodeError):
        return onnx.ModelProto()


def _data_file_for(model: Path) -> Path:
    """Where external data goes: `<model>.data`, or a numbered name if that is another's file."""
    tensors = _model_at(model).graph.initializer
    own = {x.value for tensor in tensors for x in tensor.external_data if x.key == "location"}
    names = itertools.chain([f"{model.name}.data"], (f"{model.name}.{i}.data" for i in itertools.count(1)))
    files = map(model.with_name, names)
    return next(x for x in files if not x.is_symlink() and (x.name in own or not x.exists()))
