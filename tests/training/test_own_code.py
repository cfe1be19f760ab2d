"""A user's method, backbone and optimiser, from a file outside the package."""

import dataclasses
import json
import sys

import jax
import numpy as np
import pytest

from ocl_jax import cli, testing
from ocl_jax.configuration import flags, registry
from ocl_jax.errors import UserError
from ocl_jax.methods import Single
from ocl_jax.presets import online_config
from ocl_jax.training import register
from ocl_jax.training.checkpoints import _read
from tests.support import ROOT, checkpoints_in, small, stages

EXAMPLE = ROOT / "examples/my_method.py"
SHORT = ["--config.data.first_tasks=2", "--config.method.epochs=1"]
PARTS = """
import flax.linen as nn
import optax

from ocl_jax.methods import Single, option
from ocl_jax.presets import online_config
from ocl_jax.training import register

@register("thin")
class Thin(nn.Module):
    width: int = option(7, low=1)

    @nn.compact
    def __call__(self, images, mask, train):
        return nn.Dense(self.width)(images.reshape(len(images), -1))

@register("lion")
class Lion:
    b1: float = option(0.9, low=0, high=1)

    def __call__(self, learning_rate):
        return optax.lion(learning_rate / 10, self.b1)

@register("a_b&c/d")
class Mine(Single):
    fails: bool = False

    def loss(self, key, state, batches, task):
        if self.fails:
            raise ValueError(f"labels {batches['labeled'].labels.max()}")
        return super().loss(key, state, batches, task)

def get_config(words=""):
    return online_config("a_b&c/d", words, {"": {"model.name": "thin", "optimizer.name": "lion"}})
"""


@pytest.fixture(autouse=True)
def _alone(monkeypatch, tmp_path):
    monkeypatch.setattr(cli.process, "prepare", lambda: None)
    monkeypatch.setattr(registry, "_entries", {})
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(PARTS)


def train(*more):
    return cli.main(["train", "--config=mine.py", *SHORT, *more])


def test_the_example_is_short_and_keeps_the_contract_with_an_add_on():
    assert len(EXAMPLE.read_text().splitlines()) <= 40
    flags.load("mine.py")
    config = flags.load(f"{EXAMPLE}:simclr").to_dict()
    config["data"]["first_tasks"], config["model"] = 3, {"name": "thin"}
    testing.check_contract(config)


def test_the_examples_extra_state_is_checkpointed(tmp_path):
    narrow = ["--config.model.width=2", "--config.model.blocks=1"]
    assert cli.main(["train", f"--config={EXAMPLE}", *SHORT, *narrow, "--workdir=run"]) == 0
    arrays, _ = _read(checkpoints_in(tmp_path / "run")[-1])
    assert not np.array_equal(arrays["extras:anchor:head:bias"], arrays["params:head:bias"])


def test_all_three_parts_train_and_the_run_opens_only_with_their_file(tmp_path, capsys):
    assert train("--config.optimizer.b1=0.5") == 0
    (folder,) = tmp_path.glob("runs/a_b_c_d-*")
    results = json.loads((folder / "results.json").read_text())
    assert results["config"]["optimizer"] == {"name": "lion", "b1": 0.5}
    assert results["parameters"] == 193 * 7 + 8 * 8
    assert results["accuracy_matrix"][1][1] > 80
    assert "mine.py" not in (folder / "run.json").read_text()

    registry._entries.clear()
    evaluate = ["evaluate", str(folder), "--attacks=none"]
    assert cli.main(evaluate) == 1
    assert "--config=FILE loads one of your own" in capsys.readouterr().err
    assert cli.main([*evaluate, "--config=mine.py"]) == 0

    report = ["report", "runs", "--config=mine.py", *SHORT, "--config.optimizer.b1=0.5"]
    assert cli.main(report) == 0
    assert "missing" not in capsys.readouterr().out
    (tmp_path / "mine.py").write_text(PARTS.replace("/ 10", "/ 20"))
    assert cli.main(report) == 1
    assert "no row has a result" in capsys.readouterr().err
    assert train("--config.optimizer.b1=0.5", f"--workdir={folder}") == 1
    assert "your own code has changed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("model.width=0", "model.width must be at least 1"),
        ("optimizer.b1=2", "optimizer.b1 must be at most 1"),
        ("method.fail=true", "did you mean --config.method.fails"),
        ("method.lr=1", "did you mean --config.method.learning_rate"),
        ("method.fails=true", "mine.py, line 30: ValueError"),
    ],
)
def test_mistakes_get_one_line(flag, message, capsys):
    assert train(f"--config.{flag}") == 1
    assert message in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        ("begin_task(self, key, state, data): return state", "must return `state, figures`"),
        ("begin_task(self, key, state, data): self.fails = True", "with `state.keeping`"),
        ("end_task(self, key, state, data): return state, {}", "must return the state, and"),
        ("logits(self, state, x): return x if x.sum() else -x", "use `jnp.where`"),
    ],
)
def test_a_mistake_in_a_hook_gets_its_remedy(hook, message, tmp_path, capsys):
    source = PARTS.replace("    def loss", f"    def {hook}\n\n    def loss")
    (tmp_path / "mine.py").write_text(source)
    assert train() == 1
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_variants_without_their_word_are_refused():
    with pytest.raises(UserError, match=r"write \{'': \{'model.name': 'thin'\}\}"):
        online_config("er", "", {"model.name": "thin"})


def test_a_sweep_takes_a_part_from_a_neighbouring_file_only_if_that_is_imported(tmp_path, capsys):
    config = (
        "from ocl_jax.presets import online_config\n"
        "def get_config(): return online_config('er', '', {'': {'model.name': 'thin'}})"
    )
    (tmp_path / "other.py").write_text(config)
    sweep = ["sweep", "--config=mine.py", "--config=other.py", "--seeds=0", "--dry_run"]
    assert cli.main(sweep) == 1
    assert "Thin is registered by mine.py, which this run does not load" in capsys.readouterr().out
    (tmp_path / "other.py").write_text(f"import mine\n{config}")
    before = list(sys.path)
    try:
        assert cli.main(sweep) == 0
    finally:
        sys.modules.pop("mine", None)
    assert "Runs: 2 new." in capsys.readouterr().out and sys.path == before


def test_debugging_shows_the_error_with_real_values():
    with pytest.raises(ValueError, match=r"^labels 1"):
        train("--config.method.fails=true", "--debug")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("return 1.0, (state.keeping(last=1.0), {})", r"extras\['last'\] from absent to float32"),
        ("batches['unlabeled']", "set `uses_unlabeled = True`"),
        ("return 1.0", "must return `loss, \\(state, scalars\\)`"),
    ],
)
def test_the_usual_mistakes_in_a_loss_are_named(line, message, tmp_path):
    wrong = PARTS.replace("return super().loss(key, state, batches, task)", line)
    (tmp_path / "mine.py").write_text(wrong)
    with pytest.raises(AssertionError, match=message):
        testing.check_contract(flags.load("mine.py"))


def test_register_refuses_our_names_and_other_kinds_of_thing():
    with pytest.raises(UserError, match="one of our own"):
        register("er")(type("Mine", (Single,), {}))
    with pytest.raises(UserError, match="cannot register"):
        register("mine")(type("Mine", (), {}))
    with pytest.raises(UserError, match="uses_unlabeled is no option"):

        @register("mine")
        class Annotated(Single):
            uses_unlabeled: bool = True

    with pytest.raises(UserError, match="takes a name"):
        register(Single)


class Leaky(Single):
    def forward(self, state, pixels, mask):
        return super().forward(state, pixels, mask | True)


class Growing(Single):
    def end_task(self, key, state, data):
        return state.keeping(sizes=jax.numpy.zeros(int(data.task.index) + 1))


class Stateful(Single):
    def end_task(self, key, state, data):
        return state.replace(step=state.step + next(COUNTER))


class Sociable(Single):
    def predict(self, state, pixels, task):
        scores = super().predict(state, pixels, task)
        return scores - scores.mean(0)


class Deaf(Single):
    def phases(self, state, data):
        (phase,) = super().phases(state, data)
        return [dataclasses.replace(phase, plan=lambda _: phase.plan(np.random.default_rng(0)))]


COUNTER = iter(range(100))


@pytest.mark.parametrize(
    ("cls", "clauses"),
    [
        (Leaky, [testing.ignores_padded_rows]),
        (Growing, testing.CLAUSES[:2]),
        (Stateful, [testing.continues_exactly]),
        (Sociable, [testing.predicts_each_image_alone]),
        (Deaf, [testing.follows_the_seed]),
    ],
)
def test_each_clause_catches_its_fault(cls, clauses):
    trial = testing.Trial(small(cls), stages(small(cls))[:2])
    for clause in clauses:
        with pytest.raises(AssertionError, match="breaks the contract"):
            clause(trial)
