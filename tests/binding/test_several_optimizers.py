"""A list of optimizers, and the norm that clipping reports."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from helpers import compilations, labelled, mlp
from torch import nn
from torch.optim import LBFGS, SGD, Adam, RMSprop, SparseAdam

from nnf_trainer import FallbackWarning, Trainer

CLIP = 0.05


def two_optimizers(model):
    groups = [{"params": [model[2].weight]}, {"params": [model[2].bias], "lr": 0.3}]
    return [Adam(model[0].parameters(), lr=0.01), SGD(groups, lr=0.1, momentum=0.9)]


class Pair:
    def __init__(self, model=None, optimizers=two_optimizers, loss=F.cross_entropy, **options):
        model = model or mlp()
        self.twin = copy.deepcopy(model)
        self.twins = optimizers(self.twin)
        options = {"strict": True, "engine": "reference", "max_grad_norm": CLIP, **options}
        self.trainer = Trainer(model, loss, optimizer=optimizers(model), **options)

    def eager_step(self, x, y):
        self.twin.zero_grad()
        F.cross_entropy(self.twin(x), y).backward()
        limit = self.trainer.max_grad_norm
        self.norm = limit and nn.utils.clip_grad_norm_(self.twin.parameters(), limit)
        for optimizer in self.twins:
            optimizer.step()

    def step(self, *batch):
        self.trainer(*batch)
        self.eager_step(*batch)
        self.assert_same()

    def assert_same(self):
        trainer = self.trainer
        ours = trainer.model.state_dict(), [x.state_dict()["state"] for x in trainer.optimizer]
        theirs = self.twin.state_dict(), [x.state_dict()["state"] for x in self.twins]
        torch.testing.assert_close((*ours, trainer.grad_norm), (*theirs, self.norm), check_device=False)


@pytest.mark.filterwarnings("error")
def test_each_follows_its_own_schedule_in_one_program(device):
    pair = Pair(engine="native", device=device)
    first, second = zip(pair.trainer.optimizer, pair.twins)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(x, 0.5) for x in first]
    schedulers += [torch.optim.lr_scheduler.ExponentialLR(x, 1.5) for x in second]
    for _ in range(4):
        pair.step(*labelled())
        for scheduler in schedulers:
            scheduler.step()
    assert compilations(pair.trainer) == 1
    assert all(step.plan for step in pair.trainer._main.programs())


def test_fit_reports_the_norm_of_its_last_step():
    pair, (x, y) = Pair(engine="native"), labelled(40)
    pair.trainer.fit((x, y), batch_size=4, shuffle=False, progress=False)
    for batch in zip(x.split(4), y.split(4)):
        pair.eager_step(*batch)
    pair.assert_same()


def test_in_the_eager_fallback():
    pair = Pair(loss=lambda out, y: F.cross_entropy(out, y) * bool(out.detach().numpy().size), strict=False)
    with pytest.warns(FallbackWarning):
        pair.step(*labelled())
    pair.step(*labelled())


def test_backward_and_step_alternate_with_whole_steps():
    pair = Pair()
    for _ in range(2):
        pair.step(*labelled())
        pair.trainer.backward(*(batch := labelled()))
        pair.trainer.step()
        pair.eager_step(*batch)
        pair.assert_same()


def test_a_pickled_trainer_keeps_its_optimizers_and_its_norm():
    pair, file = Pair(), io.BytesIO()
    pair.step(*labelled())
    torch.save(pair.trainer, file)
    file.seek(0)
    pair.trainer = torch.load(file, weights_only=False)
    pair.assert_same()
    pair.step(*labelled())


def test_a_sparse_table_has_an_optimizer_of_its_own():
    model = nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Linear(4, 3))
    pair = Pair(model, lambda m: (SparseAdam(m[0].parameters()), Adam(m[1].parameters())), max_grad_norm=None)
    for _ in range(3):
        pair.step(torch.randint(9, (4,)), torch.randint(3, (4,)))
    assert "SparseAdam with Adam is part of the compiled step" in str(
        pair.trainer.explain(*[torch.arange(3)] * 2)
    )


def test_they_step_in_order_and_the_list_may_change():
    pair, order = Pair(), []
    pair.step(*labelled())
    for optimizers, model in ((pair.trainer.optimizer, pair.trainer.model), (pair.twins, pair.twin)):
        optimizers[0] = RMSprop(model[0].parameters())
    pair.step(*labelled())
    for optimizer in pair.trainer.optimizer:
        optimizer.register_step_post_hook(lambda optimizer, *_: order.append(optimizer))
    pair.step(*labelled())
    assert order == pair.trainer.optimizer


def test_the_norm_is_that_of_the_last_step_that_was_taken():
    pair, (x, y) = Pair(), labelled()
    assert pair.trainer.grad_norm is None
    pair.step(x, y)
    first = pair.trainer.grad_norm
    pair.step(x[:2], y[:2])
    with pytest.raises(IndexError):
        pair.trainer(x, y + 3)
    for look in (pair.trainer.check, pair.trainer.explain, pair.trainer.evaluate, pair.trainer.backward):
        look(x, y)
    pair.trainer.model.zero_grad()
    pair.trainer.close()
    pair.assert_same()
    pair.step(x, y)
    assert first != pair.trainer.grad_norm, "a norm that the user holds was overwritten"
    pair.trainer.max_grad_norm = None
    pair.step(x, y)


def test_bad_lists_are_refused():
    model = mlp()
    adam, head = Adam(model.parameters()), model[2].parameters
    with pytest.raises(ValueError, match="optimizers 0 and 1 share a parameter"):
        Trainer(model, optimizer=[adam, SGD(head())])
    with pytest.raises(ValueError, match="LBFGS needs a closure"):
        Trainer(model, optimizer=[Adam(model[0].parameters()), LBFGS(head())])
    for bad in ([], [adam, "sgd"], [[adam]]):
        with pytest.raises(TypeError, match="or a list of them"):
            Trainer(model, optimizer=bad)
