"""Accuracy under attack: the sanity checks, the attack on CEM, and `ocl-jax evaluate`."""

import json
import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

from ocl_jax import cli
from ocl_jax.data import ImageSet, Scenario, load_dataset
from ocl_jax.evaluation import robustness
from ocl_jax.evaluation.threat import AttackOptions
from ocl_jax.methods import CILQUD, ER, METHODS
from ocl_jax.presets import offline_config
from ocl_jax.reporting.summary import closing_table
from ocl_jax.training import run
from tests.support import accuracies, digits, history, key, small

QUD = small(CILQUD)


def attacked(method, readouts=("primary",), state=None, **options):
    options = AttackOptions(**{"attacks": "pgd", "epsilon": 0.1, "apgd_steps": 10} | options)
    state = state or history(method)[-1]
    figures = robustness.robust_accuracy(key(), method, state, digits(), 4, readouts, options)
    return {name: {k: np.mean(v) for k, v in rows.items()} for name, rows in figures.items()}


def test_accuracy_falls_as_epsilon_grows_until_an_undefended_model_has_none():
    figures = [attacked(QUD, epsilon=epsilon)["primary"] for epsilon in (0, 0.03, 0.1, 0.3)]
    robust = [figure["pgd"] for figure in figures]
    assert robust[0] == figures[0]["clean"] == np.mean(accuracies(QUD, history(QUD)[-1]))
    assert (np.diff(robust) < 0).all() and robust[-1] < 1


def test_accuracy_falls_as_steps_and_restarts_grow():
    one, twenty = (attacked(QUD, steps=n, step_size=0.025)["primary"]["pgd"] for n in (1, 20))
    assert one > attacked(QUD, steps=1, step_size=0.025, restarts=5)["primary"]["pgd"] > twenty


@pytest.mark.parametrize(
    "names",
    [("rcil_qud", "cil_qud"), ("robust_vanilla", "vanilla"), ("rcil_qud_plus", "cil_qud_plus")],
)
def test_adversarial_training_gives_robustness(names):
    robust, plain = (attacked(small(METHODS[n]), epsilon=0.08)["primary"]["pgd"] for n in names)
    assert robust > plain


def test_confident_logits_do_not_pass_for_robustness():
    state = history(QUD)[-1]
    heads = jax.tree.map(lambda x: 1000 * x, state.params["head"])
    confident = state.replace(params={**state.params, "head": heads})
    assert attacked(QUD, state=confident, epsilon=0.3)["primary"]["pgd"] < 1


def test_task_il_is_attacked_within_each_task_of_two_classes():
    figures = attacked(small(ER), attacks="apgd_ce,apgd_dlr", epsilon=0.4)["primary"]
    assert figures["clean"] > 90 and max(figures["apgd_ce"], figures["apgd_dlr"]) < 5


def test_the_worst_case_is_taken_for_each_image(monkeypatch):
    def spoil_half(method, readout, attack, steps, state, task, epsilon, size, key, batch):
        odd = batch.labels % 2 == (attack == "pgd")
        others = digits().tasks[0].labeled
        wrong = np.where(batch.labels == 0, others.labels.argmax(), others.labels.argmin())
        return np.where(odd[:, None, None, None], others.take(wrong).pixels, batch.pixels)

    monkeypatch.setattr(robustness, "attack_head", spoil_half)
    figures = attacked(QUD, attacks="pgd,apgd_ce")["primary"]
    assert min(figures["pgd"], figures["apgd_ce"]) > 30 and figures["worst"] == 0


class Pixels(nn.Module):
    def __call__(self, images, mask, train):
        return images.reshape(len(images), -1)


def test_only_the_adaptive_attack_sees_a_vote_that_flips():
    # Both heads ignore the image, and a slightly brighter image votes for the second task.
    method = CILQUD(
        num_classes=4,
        num_tasks=2,
        backbone=Pixels(),
        memory_per_class=1,
        queried_per_class=1,
        neighbors=1,
    )
    state, bias = method.init(key(), (2, 2, 3)), jnp.array([1.0, 0, 0, 0])
    head = {"kernel": jnp.zeros((12, 4)), "bias": bias}
    bank = {"features": jnp.array([[0.4] * 12, [0.48] * 12]), "tasks": jnp.array([0, 1])}
    state = state.keeping(bank=bank).replace(
        params={"backbone": {}, "head": dict.fromkeys(method.heads, head)}
    )
    images = ImageSet.of(np.full((4, 2, 2, 3), 90, np.uint8), [0] * 4)
    taught = [ImageSet.of(images.sources[0][:2], [i, i + 1]) for i in (0, 2)]
    scenario = Scenario(class_names="abcd", labeled=taught, test=[images, images.select(slice(0))])
    for epsilon, left in ((0.1, 0), (0.05, 100)):
        options = AttackOptions(attacks="pgd", epsilon=epsilon, apgd_steps=5)
        figures = robustness.robust_accuracy(key(), method, state, scenario, 2, ["cem"], options)
        assert {name: row[0] for name, row in figures["cem"].items()} == {
            **dict.fromkeys(["clean", "pgd", "transfer", "block"], 100),
            **dict.fromkeys(["vote", "search", "worst"], left),
            "lost_to_vote": 100 - left,
            "lost_to_block": 0,
        }


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A short robust run on a copy of the digits, which it reads from a file."""
    home, data = tmp_path_factory.mktemp("robust"), load_dataset("digits")
    np.savez(home / "digits.npz", images=data.train.images, labels=data.train.labels)
    np.savez(home / "pool.npz", images=data.test.images.repeat(2, 1).repeat(2, 2))
    config = offline_config("rcil_qud", "custom", {})
    config.update_from_flattened_dict(
        {
            **{"data.path": str(home / "digits.npz"), "data.external_path": str(home / "pool.npz")},
            **{"data.first_tasks": 2, "model.width": 8, "model.blocks": (1,)},
            **{"method.epochs": 3, "method.batch_size": 16, "method.distilled_batch_size": 8},
            **{"method.learning_rate": 0.05, "method.crop_padding": 0, "method.flip": False},
            **{"method.attack_steps": 1, "method.queried_per_class": 10, "method.neighbors": 5},
            **{"attack.steps": 3, "attack.apgd_steps": 3, "attack.images": 60},
        }
    )
    return home, run(config, home / "run", progress=False)


@pytest.fixture
def evaluate(monkeypatch, capsys):
    def call(*arguments):
        return cli.main(["evaluate", *map(str, arguments)]), *capsys.readouterr()

    monkeypatch.setattr(cli.process, "prepare", lambda: None)
    return call


def test_a_robust_run_reports_every_readout_clean_and_attacked(finished):
    home, results = finished
    matrices, figures = results["matrices"], results["metrics"]
    assert matrices["primary"] == results["accuracy_matrix"]
    assert {"auxiliary", "cem", "il2m", "auxiliary_il2m", "robust_auxiliary"} < set(matrices)
    assert matrices["robust_primary"][0][0] is not None and matrices["robust_cem"][0] == [None] * 2
    assert figures["robust_acc"] == pytest.approx(np.mean(matrices["robust_primary"][-1]), abs=1e-3)
    assert figures["robust_cem_acc"] <= figures["robust_cem_transfer_acc"]
    assert results["threat_model"]["images"] == [30, 30] and results["data"]["pool"] == "custom"
    assert "epsilon 8/255" in closing_table(results) and "adaptive" in closing_table(results)
    assert str(home) not in (home / "run/results.json").read_text()
    assert np.asarray(Image.open(home / "run/queries/task_2.png"))[66:130, 6:70].mean() < 200


def test_evaluate_finds_the_data_needs_no_pool_and_repeats_the_runs_clean_scores(
    finished, evaluate
):
    home, results = finished
    (home / "pool.npz").unlink()
    status, printed, _ = evaluate(home / "run", "--epsilon=16/255", "--images=0")
    assert status == 0 and "epsilon 16/255" in printed and "CEM, adaptive" in printed
    (path,) = (home / "run/evaluations").iterdir()
    scores = json.loads(path.read_text())
    assert scores["format_version"] == 1 and str(home) not in path.read_text()
    for name, figures in scores["accuracy"].items():
        assert figures["clean"] == pytest.approx(results["metrics"][f"{name}_acc"], abs=1e-3)
        assert figures["worst"] <= figures["pgd"] < figures["clean"]
        assert name == "cem" or figures["worst"] == figures["pgd"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "WORKDIR"),
        ("nowhere", "does not exist"),
        (".", "did you mean run?"),
        ("run --epsilon=8", "8/255 is 0.0314"),
        ("run --epsilon=1/0", "invalid fraction"),
        ("run --attacks=fgsm", "any of pgd, apgd_ce, apgd_dlr"),
        ("run --steps=0", "steps must be at least 1"),
        ("run --readouts=cme", "no readout 'cme'"),
        ("run --config.data.path=other.npz", "not the images"),
    ],
)
def test_a_mistake_gives_one_line(arguments, message, finished, evaluate, monkeypatch):
    monkeypatch.chdir(finished[0])
    data = load_dataset("digits").test
    np.savez("other.npz", images=data.images, labels=data.labels)
    status, _, errors = evaluate(*arguments.split())
    assert status == 1 and message in errors and len(errors.splitlines()) == 1


@pytest.mark.parametrize(
    ("lost", "message"),
    [("results.json", "has not finished"), ("checkpoints/*", "missing or damaged")],
)
def test_an_earlier_checkpoint_is_never_scored_as_the_last(
    lost, message, finished, evaluate, tmp_path
):
    folder = shutil.copytree(finished[0] / "run", tmp_path / "run")
    max(folder.glob(lost)).rename(tmp_path / "lost")
    assert message in evaluate(folder)[2]
