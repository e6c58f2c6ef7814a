"""Each recipe of docs/libraries.md and docs/migrating.md learns what its library learns alone."""

import warnings

import pytest
import torch
from test_docs import ROOT, samples

import nnf_trainer
from benchmarks import libraries, library_steps
from nnf_trainer import FallbackWarning
from nnf_trainer.frontend.eager_draws import program_draws

QUICK = (libraries.with_accelerate, libraries.with_lightning, libraries.geometric)


@pytest.mark.parametrize(
    ("job", "way"),
    [
        pytest.param(job, way, id=f"{job.__name__}-{way}", marks=[] if job in QUICK else pytest.mark.slow)
        for job, (ways, _) in libraries.RECIPES.items()
        for way in ways
    ],
)
def test_a_recipe_learns_what_the_library_does(job, way, caplog):
    torch.compiler.reset()
    with warnings.catch_warnings(action="ignore"), caplog.at_level("INFO", "nnf_trainer"):
        warnings.simplefilter("error", FallbackWarning)
        ours, expected = (job(each, 12).state_dict() for each in (way, "eager"))
    assert any(record.msg.startswith("compiled") for record in caplog.records)
    torch.testing.assert_close(ours, expected, rtol=1e-3, atol=2e-5)


def with_our_draws(function):
    def drawing(*args, **kwargs):
        with program_draws():
            return function(*args, **kwargs)

    return drawing


QUICK_STEPS = (library_steps.gpytorch_svgp,)


@pytest.mark.parametrize(
    "build",
    [pytest.param(x, marks=[] if x in QUICK_STEPS else pytest.mark.slow) for x in library_steps.STEPS],
)
def test_a_librarys_own_step_compiles_and_learns_the_same(build, caplog):
    def trained(compile):
        step, module = build(compile)
        results = [step() for _ in range(10)]
        return results, module.state_dict(), [x.grad for x in module.parameters()]

    with caplog.at_level("INFO", "nnf_trainer"):
        ours = trained(library_steps.STRICTLY)
    assert 1 <= sum(x.startswith("compiled") for x in caplog.messages) <= 3
    torch.testing.assert_close(ours, trained(with_our_draws), rtol=2e-3, atol=2e-4)


@pytest.mark.slow
def test_an_agent_with_a_compiled_step_learns_and_is_saved(tmp_path, monkeypatch):
    from stable_baselines3 import TD3
    from stable_baselines3.common.buffers import ReplayBuffer

    def learnt(train):
        monkeypatch.setattr(TD3, "train", train)
        policy = {"net_arch": [16, 16], "optimizer_kwargs": {"eps": 1e-3}}
        agent = TD3("MlpPolicy", "Pendulum-v1", buffer_size=200, seed=0, policy_kwargs=policy).learn(130)
        agent.save(tmp_path / "agent"), agent.save_replay_buffer(tmp_path / "buffer")
        return TD3.load(tmp_path / "agent").policy.state_dict()

    monkeypatch.setattr(ReplayBuffer, "sample", nnf_trainer.host(ReplayBuffer.sample))
    ours, theirs = library_steps.STRICTLY(TD3.train), with_our_draws(TD3.train)
    torch.testing.assert_close(learnt(ours), learnt(theirs), rtol=2e-3, atol=2e-4)


@pytest.mark.slow
def test_an_automatic_guide_keeps_its_first_batch_and_is_traced_once(caplog):
    import pyro

    def model(x, y):
        weight = pyro.sample("weight", pyro.distributions.Normal(torch.zeros(3), 1.0).to_event(1))
        pyro.sample("y", pyro.distributions.Normal(x @ weight, 1.0).to_event(1), obs=y)

    def losses(compile):
        pyro.clear_param_store(), torch.manual_seed(0)
        guide, optimizer = pyro.infer.autoguide.AutoDelta(model), pyro.optim.ClippedAdam({"lrd": 0.9})
        step, x = compile(pyro.infer.SVI(model, guide, optimizer, pyro.infer.Trace_ELBO()).step), torch.eye(3)
        return [step(x, x[0]) for _ in range(5)]

    with caplog.at_level("DEBUG", "nnf_trainer"):
        assert losses(library_steps.STRICTLY) == pytest.approx(losses(with_our_draws), rel=1e-4)
    assert "kept the program" not in caplog.text


@pytest.mark.slow
def test_a_step_with_accelerates_accumulation_compiles():
    import accelerate

    def trained(compile):
        torch.manual_seed(0)
        accelerator, plain = (
            accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2),
            torch.nn.Linear(4, 1),
        )
        model, optimizer = accelerator.prepare(plain, torch.optim.SGD(plain.parameters(), 0.1, momentum=0.9))

        @compile
        def step(x):
            with accelerator.accumulate(model):
                accelerator.backward(model(x).square().mean())
                optimizer.step()
                optimizer.zero_grad()

        for x in torch.randn(8, 3, 4):
            step(x)
        return plain.state_dict()

    torch.testing.assert_close(trained(library_steps.STRICTLY), trained(library_steps.as_it_is))


def after_running(source, *replacements):
    """The variables of a sample from the docs, with each pair's first text replaced by its second."""
    for old, new in replacements:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    torch.compiler.reset()
    torch.manual_seed(0)
    variables = {"__name__": "sample"}
    with warnings.catch_warnings(action="error", category=FallbackWarning):
        exec(source, variables)
    return variables


SCALED_BY_TRAINER = "loss = trainer.backward(x, y, loss_scale=scaler.scale(torch.ones((), device=device)))"
SCALED_BY_TORCH = SCALED_BY_TRAINER, "loss = F.cross_entropy(model(x), y)\n    scaler.scale(loss).backward()"
BACK_END = "trainer = Trainer(model, F.cross_entropy, optimizer=optimizer)", "model.compile(backend='nnf')"


@pytest.mark.slow
@pytest.mark.parametrize("way", [[], [SCALED_BY_TORCH, BACK_END]], ids=["trainer", "backend"])
def test_the_recipe_for_a_scaler_skips_and_takes_the_steps_that_eager_does(way, caplog):
    (recipe,) = samples(ROOT / "docs/libraries.md")
    overflowing = "GradScaler(device)", "GradScaler(device, init_scale=2.0**20, growth_interval=3)"
    with caplog.at_level("INFO", "nnf_trainer"):
        ours = after_running(recipe, overflowing, *way)
    eager = after_running(recipe, overflowing, SCALED_BY_TORCH)
    assert any(record.msg.startswith("compiled") for record in caplog.records)
    assert eager["optimizer"].state and eager["scaler"].get_scale() < 2**20  # it did both
    assert ours["scaler"].state_dict() == eager["scaler"].state_dict()
    torch.testing.assert_close(ours["loss"], eager["loss"], rtol=1e-3, atol=0)
    torch.testing.assert_close(ours["model"].state_dict(), eager["model"].state_dict(), rtol=0, atol=2e-4)


@pytest.mark.slow
def test_the_recipe_in_place_of_ortmodule_learns_what_eager_does(caplog):
    recipe = "".join(samples(ROOT / "docs/migrating.md")[1:])
    imports = "import torch, torch.nn.functional as F\nfrom torch import nn\n"
    with caplog.at_level("INFO", "nnf_trainer"):
        ours = after_running(imports + recipe)["model"]
    eager = after_running(imports + recipe, ('model.compile(backend="nnf")', ""))["model"]
    assert any(record.msg.startswith("compiled") for record in caplog.records)
    assert type(ours) is type(eager)
    torch.testing.assert_close(ours.state_dict(), eager.state_dict())
