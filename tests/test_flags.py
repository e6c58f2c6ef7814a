import copy
import json

import pytest
import torch
import torch.nn.functional as F
from helpers import labelled, mlp

from nnf_trainer import PTTrainer, Trainer
from nnf_trainer.codegen_flags import Flags, parse_flags


def trainer_with(model=None, workdir=None, **flags):
    return Trainer(model or mlp(), F.cross_entropy, "cpu", flags, strict=True, workdir=workdir)


def test_an_nnfusion_script_matches_eager():
    settings = json.dumps({"optimizer": "SGD", "learning_rate": 0.05})
    flags = {"autodiff": True, "training_mode": True, "extern_result_memory": True}
    flags["training_optimizer"] = f"'{settings}'"
    given, model = dict(flags), mlp()
    twin = copy.deepcopy(model)
    trainer, optimizer = (
        PTTrainer(model, F.cross_entropy, "cpu", flags),
        torch.optim.SGD(twin.parameters(), 0.05),
    )
    for _ in range(200):
        x, y = labelled()
        optimizer.zero_grad()
        loss = F.cross_entropy(twin(x), y)
        loss.backward()
        optimizer.step()
        torch.testing.assert_close(trainer.run_by_pytorch(x, y), loss)
        torch.testing.assert_close(trainer.run_by_nnf(x, y), loss)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert flags == given
    assert not trainer.explain(x, y).fallbacks


def test_values_may_be_strings():
    given = {"autodiff": "False", "training_mode": "0", "kernels_as_files": 1, "kernel_fusion_level": "2"}
    assert parse_flags(given) == Flags(autodiff=False, training_mode=False, kernel_fusion_level=2)


def test_optimizers_from_the_flag():
    assert trainer_with().optimizer.defaults["lr"] == 0.01
    optimizer = trainer_with(training_optimizer='{"Optimizer": "adamw", "betas": [0.5, 0.6]}').optimizer
    assert (type(optimizer), optimizer.defaults["betas"]) == (torch.optim.AdamW, (0.5, 0.6))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"autodif": True}, "did you mean 'autodiff'"),
        ({"autodiff": "maybe"}, "autodiff must be true or false"),
        ({"kernel_fusion_level": 4}, "from 0 to 3"),
        ({"blockfusion_level": 1.5}, "from 0 to 2"),
        ({"training_mode": False}, "autodiff=False"),
        ({"training_optimizer": "{optimizer: SGD}"}, "not valid JSON"),
        ({"training_optimizer": "[1]"}, "JSON object"),
        ({"training_optimizer": {"optimizer": "Adan"}}, "did you mean 'Adam'"),
        ({"training_optimizer": {"speed": 1}}, "speed"),
        ({"training_optimizer": {"learning_rate": -1}}, "learning rate"),
    ],
)
def test_bad_flags_are_named(flags, message):
    with pytest.raises(ValueError, match=message):
        trainer_with(**flags)


def test_idle_flags_warn_once():
    with pytest.warns(UserWarning, match="no effect.*cse, num_stream") as caught:
        trainer_with(cse=True, num_stream=2)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("training_mode", [True, False])
def test_without_autodiff_weights_are_external_or_frozen(training_mode):
    trainer, batch = trainer_with(autodiff=False, training_mode=training_mode), labelled()
    first = trainer(*batch)
    torch.testing.assert_close(first, trainer.run_by_pytorch(*batch))
    trainer.model[0].weight.data.mul_(2)
    torch.testing.assert_close(trainer(*batch), trainer.run_by_pytorch(*batch) if training_mode else first)
    with pytest.raises(ValueError, match="autodiff"):
        trainer.backward(*batch)


@pytest.mark.parametrize("extern", [True, False])
def test_result_memory(extern):
    trainer, batch = trainer_with(extern_result_memory=extern), labelled()
    first, second = trainer(*batch), trainer(*batch)
    assert (first.data_ptr() != second.data_ptr()) == extern


def test_each_fusion_level_has_fewer_kernels():
    batch = labelled()
    counts = [len(trainer_with(kernel_fusion_level=level).explain(*batch).steps) for level in range(4)]
    assert counts == sorted(set(counts), reverse=True)


def test_source_files_and_workdir(tmp_path):
    counts = []
    for i, flags in enumerate([{"kernels_as_files": False}, {"kernels_files_number": 3}]):
        trainer_with(workdir=tmp_path / str(i), **flags)(*labelled())
        counts.append(len(list((tmp_path / str(i)).rglob("*.cpp"))))
    assert counts == [1, 3]
    assert {"model.onnx", "graph_imported.txt", "graph_step.txt"} <= {
        x.name for x in (tmp_path / "0").iterdir()
    }
