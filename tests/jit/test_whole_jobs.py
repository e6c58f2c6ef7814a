"""What the engine decides over a whole job, and over many jobs in one process."""

import contextlib
import copy
import logging
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import Twins, compilations, labelled, mlp
from torch import nn

from nnf_trainer import FallbackWarning, Trainer, UnsupportedError
from nnf_trainer.backends.cpu import workspace
from nnf_trainer.backends.cpu.executable import Native
from nnf_trainer.jit import account, builder, dispatcher, function
from nnf_trainer.jit.verification import dry_runs
from nnf_trainer.runtime import BoundProgram

LENIENT = {"engine": "reference", "strict": False}
pytestmark = pytest.mark.filterwarnings("error::nnf_trainer.FallbackWarning")


def compiled_runs(trainer):
    return sum(program.runs for program in trainer._main.programs())


def tagger(width=8, dropout=0.0):
    return nn.Sequential(
        nn.Embedding(50, width), nn.Dropout(dropout), nn.LayerNorm(width), nn.Linear(width, 50)
    )


def per_token(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def texts(count, seed=0):
    choose = random.Random(seed)
    return [torch.randint(50, (2, min(128, 4 + int(choose.lognormvariate(3.8, 0.4))))) for _ in range(count)]


@pytest.mark.parametrize("seed", range(3))
def test_a_large_model_compiles_no_exact_length_and_soon_one_range(monkeypatch, seed):
    monkeypatch.setattr(dispatcher, "LARGE_MODEL", 100)
    pair = Twins(tagger(), per_token, **LENIENT)
    for ids in texts(60, seed):
        pair.step(ids, ids)
    assert compilations(pair.trainer) <= 2 and all(x.ranges for x in pair.trainer._main.programs())
    assert compiled_runs(pair.trainer) >= 54


@pytest.mark.parametrize(
    ("lengths", "capacity"), [((24, 15, 19, 17, 24, 21), 48), ((90, 37, 128, 50, 45, 60), 128)]
)
def test_where_padding_is_skipped_a_range_has_ample_room_unless_lengths_are_cut_off(
    monkeypatch, lengths, capacity
):
    monkeypatch.setattr(dispatcher, "LARGE_MODEL", 100)
    pair = Twins(tagger(), per_token, strict=False)
    for length in lengths:
        pair.step(*torch.randint(50, (2, 2, length)))
    (program,) = pair.trainer._main.programs()
    assert [x.capacity for x in program.ranges] == [capacity]


def test_a_large_model_with_one_length_compiles_at_its_second_call(monkeypatch):
    monkeypatch.setattr(dispatcher, "LARGE_MODEL", 100)
    ids = torch.randint(50, (2, 9))
    assert compiled_runs(Twins(tagger(), per_token, **LENIENT).train(ids, ids).trainer) == 2


def test_episodes_that_keep_growing_take_three_compilations():
    pair = Twins(mlp(), F.cross_entropy, **LENIENT)
    for episode in range(150):
        pair.step(*labelled(int(torch.randint(10, 20 + 3 * episode, ()))))
    assert compilations(pair.trainer) <= 3 and compiled_runs(pair.trainer) >= 140


def test_a_resumed_run_equals_an_unbroken_one():
    def trainer_of(model):
        return Trainer(model, per_token, optimizer=torch.optim.SGD(model.parameters(), 0.1), **LENIENT)

    model, batches = tagger(dropout=0.2), texts(40)
    trainer = trainer_of(model)
    for ids in batches[:20]:
        trainer(ids, ids)
    resumed, state = trainer_of(copy.deepcopy(model)), torch.get_rng_state()
    expected = [trainer(ids, ids) for ids in batches[20:]]
    torch.set_rng_state(state)
    torch.testing.assert_close([resumed(ids, ids) for ids in batches[20:]], expected)
    assert 0 < compiled_runs(resumed) < 20


def short_job(steps, width=7):
    trainer, batch = Trainer(mlp(5, width, 3), F.cross_entropy, **LENIENT), labelled()
    for _ in range(steps):
        trainer(*batch)
    return trainer


def test_many_short_jobs_share_one_allowance():
    programs = [x for width in range(2, 42) for x in short_job(3, width)._main.programs()]
    spent = [x.costs.compiling for x in programs]
    assert len(programs) > 1 and sum(spent) <= account.ALLOWANCE + max(spent)


def test_a_debt_holds_a_long_job_back_only_for_a_while_and_says_so(monkeypatch):
    monkeypatch.setattr(account, "_LONG_WAIT_STEPS", 50)
    account.ACCOUNT.add(-account.ALLOWANCE - 0.05)
    with pytest.warns(FallbackWarning, match="not yet paid.*first call.*strict=True") as caught:
        trainer = short_job(500)
    assert len(caught) == 1 and 0 < compiled_runs(trainer) < 450


def test_a_debt_hides_no_refusal():
    account.ACCOUNT.add(-account.ALLOWANCE - 1)
    trainer = Trainer(mlp(), lambda out, y: F.cross_entropy(out, y) * random.random(), **LENIENT)
    with pytest.warns(FallbackWarning, match="random"):
        trainer(*labelled())


def test_what_a_closed_trainer_saved_stays_in_the_account():
    trainer = short_job(50)
    before = account.ACCOUNT.balance()
    trainer.close()
    assert account.ACCOUNT.balance() == before


def test_every_edit_in_a_notebook_is_compiled_or_logged(caplog):
    model, batch = mlp(), labelled()
    trainer = Trainer(model, F.cross_entropy, **LENIENT)
    account.ACCOUNT.add(-account.ALLOWANCE)
    for activation in (nn.ReLU, nn.GELU, nn.SiLU):
        model[1] = activation()
        caplog.clear()
        with caplog.at_level(logging.INFO, "nnf_trainer"):
            for _ in range(220):
                trainer(*batch)
        assert 1 <= len(caplog.records) <= 3


def test_a_refusal_that_no_size_avoids_is_not_traced_for_each(caplog):
    model = mlp()
    model[2].register_forward_hook(lambda *arguments: print(end=""))
    trainer = Trainer(model, F.cross_entropy, **LENIENT)
    with caplog.at_level(logging.INFO, "nnf_trainer"), pytest.warns(FallbackWarning, match="print"):
        for rows in range(50, 70):
            trainer(*labelled(rows))
    assert len(caplog.records) == 2


def test_a_hook_that_needs_exact_sizes_is_not_traced_for_each(caplog):
    model = mlp()
    model[2].register_full_backward_hook(lambda *arguments: None)
    trainer = Trainer(model, F.cross_entropy, **LENIENT)
    with caplog.at_level(logging.INFO, "nnf_trainer"), pytest.warns(FallbackWarning, match="hook"):
        for rows in range(50, 70):
            trainer(*labelled(rows))
    assert len(caplog.records) == 2


def test_the_warning_names_what_needs_exact_sizes():
    def loss(out, y):
        return (out - y).median(dim=1).values.square().mean()

    trainer = Trainer(nn.Linear(4, 4), loss, **LENIENT)
    with pytest.warns(FallbackWarning, match=rf"median.*{__file__}:{loss.__code__.co_firstlineno + 1}"):
        for length in range(10, 40):
            trainer(*torch.randn(2, 3, length, 4))


class Skipping(nn.ModuleList):
    def __init__(self, skips):
        super().__init__(nn.Linear(3, 3) for _ in range(12))
        self.skips = skips

    def forward(self, x):
        for i, layer in enumerate(self):
            x = x if self.skips(x, i) else x + layer(x).tanh() / 9
        return x


def test_many_random_branches_run_as_in_plain_pytorch_from_the_first_step():
    pair, x = Twins(Skipping(lambda x, i: torch.rand(()) < 0.2), F.mse_loss, **LENIENT), torch.randn(2, 3)
    with pytest.warns(FallbackWarning, match="many random draws.*torch.where") as caught:
        torch.manual_seed(1)
        losses = [pair.trainer(x, x) for _ in range(40)]
    torch.manual_seed(1)
    torch.testing.assert_close(losses, [pair.eager_step(x, x) for _ in range(40)])
    assert len(caught) == 1 and not pair.trainer._main.programs()


def test_random_branches_that_are_hardly_ever_taken_compile():
    trainer = Trainer(Skipping(lambda x, i: torch.rand(()) < 0.001), F.mse_loss, **LENIENT)
    trainer(*torch.randn(2, 2, 3))
    assert compiled_runs(trainer) == 1


def test_branches_that_rarely_repeat_are_soon_no_longer_tried(monkeypatch):
    trainer, tries = Trainer(Skipping(lambda x, i: x[i, 0] > 0), F.mse_loss, **LENIENT), []
    with pytest.warns(FallbackWarning, match="not paying.*torch.where"):
        for _ in range(80):
            trainer(*torch.randn(2, 12, 3))
    real = BoundProgram._execute
    monkeypatch.setattr(BoundProgram, "_execute", lambda *arguments: tries.append(1) or real(*arguments))
    for _ in range(130):
        trainer(*torch.randn(2, 12, 3))
    assert len(tries) < 130 / 2


def test_a_large_model_that_is_refused_is_so_from_its_first_call(monkeypatch):
    monkeypatch.setattr(dispatcher, "LARGE_MODEL", 100)
    trainer, (ids,) = Trainer(tagger(), lambda *x: per_token(*x) * random.random(), **LENIENT), texts(1)
    with pytest.warns(FallbackWarning, match="random"):
        trainer(ids, ids)


@pytest.mark.parametrize("fails", [False, True])
def test_a_fixed_number_of_steps_run_eagerly_while_a_spare_core_compiles(monkeypatch, fails):
    def failing(self):
        raise UnsupportedError("the compiler broke")

    monkeypatch.setattr(builder, "core_count", lambda: 99)
    monkeypatch.setattr(builder, "_WORTH_A_HEAD_START", 0.0)
    monkeypatch.setattr(builder, "_LONGEST_HEAD_START", 3)
    pair = Twins(mlp(), F.cross_entropy, torch.optim.Adam, strict=False).train(*labelled())
    assert (compilations(pair.trainer), compiled_runs(pair.trainer)) == (1, 0)
    if fails:
        monkeypatch.setattr(Native, "wait_until_built", failing)
    with pytest.warns(FallbackWarning, match="broke") if fails else contextlib.nullcontext():
        pair.train(*labelled())
    assert compiled_runs(pair.trainer) == (0 if fails else 3)


def test_an_eager_step_of_a_large_model_does_not_come_on_top_of_a_programs_memory(monkeypatch):
    monkeypatch.setattr(function, "_LARGE_STEP", 0)
    monkeypatch.setattr(dry_runs, "_WORTH_TRIMMING", 0)
    pair = Twins(mlp(), F.cross_entropy, strict=False).train(*labelled(4))
    assert workspace._idle
    pair.step(*labelled(3))
    assert not workspace._idle and compiled_runs(pair.trainer) == 3


def test_long_attention_counts_as_skipping_its_padding():
    layer = nn.TransformerEncoderLayer(32, 2, 32, dropout=0.0, batch_first=True)
    trainer = Trainer(layer, lambda y, _: y.square().mean(), strict=True, verify=False)
    for length in (4, 190):
        trainer(torch.randn(2, length, 32), torch.zeros(()))
    assert trainer._main.specializer.latest.costs.skips_padding
