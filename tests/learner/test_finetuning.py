"""Fine-tuning is kept only where held-out images gain, and says what it forgets."""

import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from ocl_jax import cli
from ocl_jax.learner import Learner
from ocl_jax.learner.updating import finetune
from ocl_jax.methods.frozen import base
from ocl_jax.models.pretrained import Pretrained
from tests.learner.pictures import latest, write_classes, write_pile, write_shifted

EPOCHS = 40


@pytest.fixture(scope="module")
def _shifted_model(tmp_path_factory, backbone):
    folder = tmp_path_factory.mktemp("shifted")
    pile = write_pile(folder / "pile", range(3), count=2)
    Learner(folder / "model").update(write_shifted(folder / "labeled"), pile, backbone=backbone)
    return folder / "model"


@pytest.fixture
def learner(_shifted_model, monkeypatch):
    """A model whose frozen backbone is thrown by shifts."""
    monkeypatch.setitem(base.FIRST_SESSION, "learning_rate", 1e-2)
    return Learner(shutil.copytree(_shifted_model, "model"))


@pytest.mark.slow
def test_fine_tuning_trains_the_backbone_and_resumes(learner, monkeypatch):
    before = learner.evaluate(write_shifted("test", seed=9)).accuracy
    Learner(shutil.copytree("model", "unbroken")).update(finetune_epochs=EPOCHS)
    monkeypatch.setattr(finetune, "CHECKPOINT_SECONDS", 0)
    saving, steps = finetune.Checkpoints.save, []

    def save_and_stop_once(self, state, record):
        steps.append(int(state.step))
        if len(steps) == 1:
            saving(self, state, record)
            raise KeyboardInterrupt

    monkeypatch.setattr(finetune.Checkpoints, "save", save_and_stop_once)
    with pytest.raises(KeyboardInterrupt):
        learner.update(finetune_epochs=EPOCHS)
    assert "takes the fine-tuned backbone" in str(learner.update(finetune_epochs=EPOCHS))
    assert steps.count(1) == 1
    assert latest("model").backbone.digest == latest("unbroken").backbone.digest
    assert learner.evaluate("test").accuracy > before + 15
    assert not list(Path("model").glob("arrays/*.checkpoint"))
    assert learner.update(finetune_epochs=EPOCHS).repeat


def test_a_pile_is_forgotten_after_a_warning_and_can_be_given_again(learner, monkeypatch, caplog):
    pile, labeled = write_pile("pile", [0], count=3, seed=4), write_classes("a", {"cat": 0}, 1, 5)
    learner.update(unlabeled=pile)
    learner.update(labeled)
    assert learner.update(unlabeled=pile).repeat
    train, said = finetune._trained, []
    monkeypatch.setattr(finetune, "_trained", lambda *x: said.append(caplog.text) or train(*x))
    learner.update(unlabeled=write_pile("new", [1], count=2, seed=6), finetune_epochs=EPOCHS)
    assert "forgets 9 earlier unlabeled images" in said[0]
    assert np.sum(~latest("model").examples.labeled) == 2
    assert learner.update(unlabeled=pile).unlabeled == 3
    assert (learner.update(unlabeled=pile).number, learner.update(labeled).number) == (5, 3)


def test_without_a_gain_the_model_keeps_its_features_and_its_pile(learner, monkeypatch, capsys):
    monkeypatch.setitem(base.FIRST_SESSION, "learning_rate", 0.0)
    before, report = latest("model"), learner.update(finetune_epochs=1)
    assert report.finetuning.tuned == report.finetuning.frozen < report.finetuning.held_out
    assert "keeps its frozen features" in str(report)
    after = latest("model")
    assert after.backbone == before.backbone
    assert np.array_equal(after.examples.features, before.examples.features)
    assert np.array_equal(after.flag.limits, before.flag.limits)
    assert cli.main(["update", "model", "--history"]) == 0
    assert "fine-tuned" not in capsys.readouterr().out


@pytest.mark.parametrize(("count", "cause"), [(4, "needs five labels"), (5, "all 2 held-out")])
def test_nothing_is_trained_where_no_gain_could_show(count, cause, monkeypatch):
    monkeypatch.delattr(finetune, "_trained")
    labeled = write_classes("a", {"cat": 0, "dog": 1}, count)
    assert cause in str(Learner("model").update(labeled, finetune_epochs=1))


@pytest.mark.slow
def test_fine_tuning_in_parts_gives_the_whole_batchs_result(learner, monkeypatch):
    model = latest("model")
    replay = model.examples[model.examples.replay]
    pixels = np.random.default_rng(0).integers(256, size=(len(replay), 8, 8, 3), dtype=np.uint8)

    def change(epochs):
        tuned = finetune._trained(model.backbone, replay, pixels, epochs, learner._folder)
        name = "params/blocks/value/kernel"
        return tuned.weights.arrays[name] - model.backbone.weights.arrays[name]

    whole, sizes = change(1), []
    finetune.loop._bind.cache_clear()  # Or the step that is already compiled would run.
    monkeypatch.setattr(Pretrained, "images_at_once", lambda *x, **_: sizes.append(x[1]) or 4)
    assert np.abs(whole).mean() > 1e-3
    assert change(1) == pytest.approx(whole, abs=1e-4)
    assert sizes == [16]


@pytest.mark.slow
def test_an_export_with_merged_adapters_gives_what_predict_gives(learner, monkeypatch):
    assert learner.update(finetune_epochs=EPOCHS).finetuning.gained
    learner.export("deploy")
    monkeypatch.syspath_prepend("deploy")
    served = runpy.run_path("deploy/serve.py")["predict"]
    del sys.modules["preprocess"]
    for p in learner.predict(write_shifted("test", count=3, seed=9)):
        row = served(Path(p.path).read_bytes())
        assert (row["label"], row["unknown"]) == (p.label, p.unknown)
        assert (row["score"], row["novelty"]) == pytest.approx((p.score, p.novelty), abs=1e-4)
