"""The text architectures of transformers take a range of lengths, with their defaults and padded batches."""

import pytest
import zoo
from poisoning import poison  # noqa: F401
from ranged import Ranged

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def has_two_lengths(model):
    """FSMT makes its decoder's input from the source, so its labels must be as long as that."""
    return model.config.is_encoder_decoder and model.config.model_type != "fsmt"


def batch(model, length, target_length):
    """As a collator pads it. A decoder's labels have a length of their own."""
    given = zoo.text_batch((length, length - 3))
    if has_two_lengths(model):
        given["labels"] = zoo.text_batch((target_length - 2, target_length))["labels"]
    return list(given.values())


def ranged(name):
    model, example = zoo.build(name)
    images = {key: x for key, x in example.items() if key == "pixel_values"}

    def objective(ids, mask, labels):
        result = model(input_ids=ids, attention_mask=mask, labels=labels, **images)
        return {"loss": result.loss, "logits": result.logits}

    first = batch(model, zoo.LENGTH, 7)
    if "bird" in name:
        objective(*first)  # its first call changes the kind of its attention
    apart = has_two_lengths(model)
    ranges = {((0, 1), (1, 1)): 24, ((2, 1),): 16} if apart else {((0, 1), (1, 1), (2, 1)): 24}
    return model, Ranged(objective, model, first, ranges)


# Reformer runs in eager PyTorch at any size, and Perceiver's loss takes only one length there too.
NAMES = [name for name in zoo.names(*zoo.TASKS) if not name.endswith(("/reformer", "/perceiver"))]
# These need exact sizes, and each has a part of its cause here.
EXACT = {
    **dict.fromkeys(("causal/mamba", "causal/falcon_mamba", "causal/jamba", "causal/zamba"), "plain integer"),
    **dict.fromkeys(("causal/rwkv", "causal/recurrent_gemma", "causal/cpmant"), "plain integer"),
    **dict.fromkeys(("masked/funnel", "seq2seq/led"), "plain integer"),
    "masked/longformer": "depends on its strides",
    "seq2seq/fsmt": "writes to a tensor of the batch",
    "masked/fnet": "fft",
    "seq2seq/t5gemma2": "a transform",
    "causal/jetmoe": "has to equal a fixed size",
}


@pytest.mark.parametrize("name", NAMES)
def test_an_architecture_takes_a_range_or_says_why_not(name):
    causes = list(ranged(name)[1].exported.dynamism.exact_axes.values())
    if name in EXACT:
        assert EXACT[name] in causes[0]
    else:
        assert not causes


def test_nearly_all_take_a_range():
    assert len(EXACT) <= 0.05 * len(NAMES)


SAMPLE = {
    "causal/gpt2": "a cache",
    "causal/afmoe": "a cache with a window, and experts",
    "causal/bloom": "a custom function",
    "causal/deepseek_v32": "topk along the sequence",
    "causal/mamba2": "chunks",
    "causal/olmo_hybrid": "a loop over chunks",
    "seq2seq/t5": "two lengths",
}


@pytest.mark.parametrize("name", SAMPLE)
def test_values_at_other_lengths(name):
    model, trace = ranged(name)
    for lengths in ((9, 13), (21, 4)):
        trace.assert_follows_eager(*batch(model, *lengths), rtol=1e-3, atol=1e-4)
