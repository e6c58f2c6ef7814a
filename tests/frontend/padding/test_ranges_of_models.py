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


def test_nearly_every_architecture_takes_a_range():
    """Reformer is left out, since it runs in eager PyTorch at any size."""
    names = [name for name in zoo.names(*zoo.TASKS) if "reformer" not in name]
    exact = {name: axes for name in names if (axes := ranged(name)[1].exported.dynamism.exact_axes)}
    assert len(exact) <= 0.05 * len(names), exact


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
