"""Steps that skip dead rows follow eager PyTorch on awkward batches, with NaN in those rows' memory."""

import copy
import functools
import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import SeededTwins, compilations, training_state
from padded_text import (  # noqa: F401
    ALL_HEADS,
    LENGTH,
    MASKS,
    READING_HEADS,
    ROWS,
    SKIPPING_HEADS,
    WORDS,
    Encoder,
    Net,
    additive,
    at_any_size,
    awkward_batches,
    batch_of,
    by_hand,
    cases,
    fewer_keys,
    relative,
    right_padded,
)
from poisoning import harsh, poison  # noqa: F401
from torch import nn
from torch.utils.checkpoint import checkpoint

import nnf_trainer
from nnf_trainer.frontend import results
from nnf_trainer.schedule import blocks


def followed(model, **options):
    twins = SeededTwins(model, rtol=2e-4, atol=2e-5, **options)
    for batch in awkward_batches():
        twins.step(*batch)
    assert compilations(twins.trainer) == 1
    return twins


def explained(twins):
    """The percentage of work that is skipped where a quarter of the tokens are real, and all that is said."""
    summary = twins.trainer.explain(*batch_of(right_padded())).summary
    return int(summary.partition("It skips ")[2].partition("%")[0] or 0), summary


@pytest.mark.parametrize(
    ("masking", "head"),
    cases(
        [("lowest", "next token"), ("keys", "mean"), ("window", "shifted logits"), ("pairs", "last token")],
        [(masking, head) for masking in MASKS for head in SKIPPING_HEADS if head != "first token"],
    ),
)
def test_dead_rows_are_skipped(masking, head):
    skipped, _ = explained(followed(Net(masking, head)))
    assert skipped >= (5 if masking == "mild" else 25)


@pytest.mark.parametrize("masking", cases([], [(x,) for x in MASKS]))
def test_the_last_layer_computes_only_the_first_token(masking):
    """That is known when compiling, so it does not count as skipped. A mask must hide keys to add to it."""
    twins = followed(Net(masking, "first token"))
    steps = twins.trainer.explain(*batch_of(right_padded())).steps
    last = next(x for x in steps if x.kind == "matmul" and "blocks.1.mlp.1" in x.origins)
    assert last.summary.startswith(f"{ROWS}x")
    if masking not in ("flag", "mild"):
        assert explained(twins)[0] >= 5


@pytest.mark.parametrize(
    ("attend", "masking", "head"),
    cases(
        [(by_hand, "lowest", "softmax")],
        [
            *(
                (by_hand, x, y)
                for x in ("keys", "lowest", "triangle", "pairs")
                for y in ("softmax", "weighted")
            ),
            *((relative, x, "next token") for x in ("keys", "causal", "triangle")),
            (fewer_keys, "flag", "next token"),
        ],
    ),
)
def test_other_forms_of_attention(attend, masking, head):
    skipped, _ = explained(followed(Net(masking, head, attend=attend)))
    assert skipped >= (5 if attend is fewer_keys else 25)


@pytest.mark.parametrize("masking", cases([], [(x,) for x in MASKS]))
def test_the_backward_pass_skips_rows_that_are_only_returned(masking):
    skipped, _ = explained(followed(Net(masking, "logits")))
    assert skipped >= (5 if masking == "mild" else 20)


@pytest.mark.parametrize("head", cases([], [("next token",), ("logits",)]))
def test_checkpoints_keep_no_rows_alive(head):
    assert explained(followed(Net("causal", head, depth=3, checkpointed=True).eval()))[0] >= 20


@pytest.mark.slow
def test_a_selection_by_the_mask(monkeypatch):
    monkeypatch.setitem(
        ALL_HEADS, "selected", lambda net, h, mask, labels: net.head(h)[mask].square().sum() / 100
    )
    twins = SeededTwins(Net("keys", "selected", depth=1), rtol=2e-4, atol=2e-5)
    for batch in itertools.islice(awkward_batches(), 5):
        twins.step(*batch)
    assert explained(twins)[0] >= 25


@pytest.mark.parametrize(
    "head", cases([("logits",), ("router",), ("penalty",)], [(x,) for x in READING_HEADS])
)
def test_rows_that_something_reads_are_kept(head):
    _, summary = explained(followed(Net("causal", head, depth=1)))
    if cause := READING_HEADS[head][1]:
        assert cause in summary.partition("still computed, because of")[2]


def test_a_mask_of_ten_thousand_hides_keys_only_while_the_scores_are_small():
    twins = SeededTwins(Encoder(hidden=-1e4), rtol=2e-4, atol=2e-5)
    for batch in itertools.islice(awkward_batches(), 5):
        twins.step(*batch)
    assert explained(twins)[0] >= 25

    def favour_pads(model, optimizer):
        """Their keys are then so large that they take all the weight."""
        model.embedding.weight.data[0] = 1e5 * model.embedding.weight.data[1]

    twins.both(favour_pads)
    batch = batch_of(right_padded())
    torch.testing.assert_close(twins.trainer(*batch), twins.twin(*batch).detach(), rtol=1e-3, atol=1e-4)
    assert explained(twins)[0] < 25


def test_an_encoder_of_torch():
    assert explained(followed(Encoder()))[0] >= 25


def test_a_label_out_of_range_raises_even_in_a_pad():
    twins = SeededTwins(Net("causal", "next token", depth=1))
    ids, mask, labels = batch_of(right_padded())
    twins.step(ids, mask, labels)
    before = training_state(twins.model, twins.optimizer)
    labels[0, -1] = WORDS
    with pytest.raises(IndexError):
        twins.trainer(ids, mask, labels)
    torch.testing.assert_close(training_state(twins.model, twins.optimizer), before, rtol=0, atol=0)


@pytest.mark.parametrize("masking", cases([("lowest",)], [("lowest",), ("keys",)]))
def test_under_autocast(masking):
    """That turns the lowest float32 into minus infinity, so a query that sees no key gives zeros."""
    twins = SeededTwins(Net(masking, "next token", depth=1), rtol=2e-2, atol=4e-3)
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        for batch in awkward_batches():
            twins.step(*batch)
        assert explained(twins)[0] >= 25


def test_under_autocast_a_bias_as_long_as_the_rows_is_not_taken_for_them():
    twins = SeededTwins(nn.Linear(16, 24), F.cross_entropy, rtol=2e-2, atol=4e-3)
    nn.init.normal_(twins.model.bias)
    twins.twin.load_state_dict(twins.model.state_dict())
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        for ignored in (0, 18):
            twins.step(
                torch.randn(24, 16), torch.randint(24, (24,)).masked_fill(torch.arange(24) < ignored, -100)
            )


@pytest.mark.parametrize(
    ("masking", "head"),
    cases([("causal", "logits")], [(x, y) for x in ("causal", "flag", "lowest") for y in ALL_HEADS]),
)
def test_with_a_range_of_lengths(masking, head, monkeypatch):
    monkeypatch.setattr(results, "ALWAYS_MAPPED", 1)  # so that results are cropped without a copy
    twins, rng = SeededTwins(Net(masking, head), rtol=2e-4, atol=2e-5), random.Random(0)
    for length in (LENGTH - 1, 5):
        twins.step(*next(awkward_batches(length)))
    for batches in zip(*(awkward_batches(n) for n in (2, 7, 17, LENGTH))):
        twins.step(*rng.choice(batches))
    assert "It skips" in twins.trainer.explain(*next(awkward_batches(7))).summary


@pytest.mark.slow
def test_the_padded_queries_of_a_range_keep_no_keys_alive(monkeypatch):
    """Their rows of an additive mask are all -inf, and so have no largest entry to be far below."""

    def added(mask):
        return {"attn_mask": additive(mask[:, None, None, :].expand(-1, 1, mask.shape[1], -1), -1e30)}

    monkeypatch.setitem(MASKS, "added", added)
    twins = SeededTwins(Net("added", "mean", depth=1), rtol=2e-4, atol=2e-5)
    for length in (LENGTH - 2, LENGTH - 1):
        twins.step(*batch_of(right_padded(length, 0.5)))
    one_token = (torch.arange(LENGTH - 1) == 0).expand(ROWS, -1)
    summary = twins.trainer.explain(*batch_of(one_token)).summary
    assert int(summary.partition("It skips ")[2].partition("%")[0]) >= 45


@pytest.mark.parametrize("head", cases([("smoothed",)], [(x,) for x in ALL_HEADS]))
def test_a_wide_product_goes_by_blocks(head, monkeypatch, tmp_path):
    for name, value in {"SMALLEST": ROWS * LENGTH * WORDS * 4, "ROWS": LENGTH, "LEAST_WIDENING": 1}.items():
        monkeypatch.setattr(blocks, name, value)
    followed(Net("causal", head, depth=1), workdir=tmp_path)
    if head in ("next token", "smoothed", "weighted", "z-loss", "distilled"):
        assert f"float32[{ROWS * LENGTH * WORDS}]" not in (tmp_path / "program.txt").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_step_function_with_two_backward_passes(checkpointed):
    """The first is by a value in the middle, as in adversarial training. The second returns its logits."""

    def step_of(net):
        optimizer = torch.optim.SGD(net.parameters(), 0.1)

        def loss_and_logits(h, mask, labels):
            block = functools.partial(net.blocks[0], **net.masking(mask))
            h = checkpoint(block, h, use_reentrant=False) if checkpointed else block(h)
            return net.finish(net, h, mask, labels).values()

        def step(ids, mask, labels):
            start = net.embedding(ids).detach().requires_grad_()
            loss, _ = loss_and_logits(start, mask, labels)
            loss.backward()
            loss, logits = loss_and_logits(net.embedding(ids) + start.grad, mask, labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach(), logits.detach(), start.grad

        return step

    nets = [net := Net("causal", "logits", depth=1).eval(), copy.deepcopy(net)]
    ours, eager = nnf_trainer.compile(step_of(nets[0]), strict=True), step_of(nets[1])
    for batch in awkward_batches():
        found = [(step(*batch), x.state_dict()) for step, x in zip((ours, eager), nets)]
        torch.testing.assert_close(*found, rtol=2e-4, atol=2e-5, equal_nan=True)
    assert "It skips" in ours.explain(*batch_of(right_padded())).summary
