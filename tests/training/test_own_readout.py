"""A readout of the user's own is evaluated, attacked, tabled and plotted like ours."""

import contextlib
import dataclasses
import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ocl_jax import cli, testing
from ocl_jax.configuration import flags, registry
from ocl_jax.configuration.blueprint import build_blueprint
from ocl_jax.data import load_dataset
from ocl_jax.errors import UserError
from ocl_jax.evaluation import robustness
from ocl_jax.evaluation.threat import AttackOptions
from ocl_jax.experiments import plots, tables
from ocl_jax.experiments.collect import collect
from ocl_jax.methods import METHODS, AdaptiveAttack, Readout, Single
from ocl_jax.methods.readouts import all_scores, readouts_of
from ocl_jax.presets import online_config
from ocl_jax.training import open_run, register, run
from tests.support import ROOT, digits, history, initial, key, quick, small

pytestmark = pytest.mark.usefixtures("own_code")
EXAMPLE = ROOT / "examples/my_readout.py"
SHORT = {"data__first_tasks": 2, "method__epochs": 1}


def test_the_example_is_fitted_attacked_tabled_and_plotted(capsys):
    # At a rate of 0 the head stays at chance, so only a fitted readout can be right.
    fields = SHORT | {"method__learning_rate": 0.0, "attack__attacks": "pgd", "attack__steps": 3}
    config = quick(flags.load(f"{EXAMPLE}:class_il"), **fields, attack__epsilon=0.2)
    beside = run(config, "runs/beside", progress=False)
    main = run(config | {"main_readout": "nearest"}, "runs/main", progress=False)
    figures = beside["metrics"]
    assert figures["nearest_acc"] > 85 > 50 > figures["acc"]
    assert figures["robust_nearest_acc"] < figures["nearest_acc"] - 20
    assert main["accuracy_matrix"] == beside["matrices"]["nearest"]
    assert main["metrics"]["robust_acc"] == main["metrics"]["robust_nearest_acc"]
    assert np.mean(main["class_accuracy"]) > 85

    test, opened = load_dataset("digits").test, open_run("runs/beside")
    images, names = test.images[test.labels < 4], test.labels[test.labels < 4].astype(str)
    assert np.mean(opened.predict(images, readout="nearest") == names) > 0.85
    assert cli.main(["evaluate", "runs/beside"]) == 0
    assert "Nearest stored image, PGD" in capsys.readouterr().out

    registry._entries.clear()  # A report needs no file of the user's.
    assert cli.main(["report", "runs"]) == 0
    report = capsys.readouterr().out
    assert "Nearest stored image" in report and "main_readout=nearest" in report
    (section,) = tables.of_groups(collect([Path("runs/beside")])[0])
    curves = next(plots.figures(section))[1].axes[0].lines
    assert curves[1].get_label().startswith(" er, Nearest stored image")
    assert curves[1].get_ydata()[-1] == pytest.approx(figures["nearest_acc"], abs=1e-3)


def test_a_flag_names_a_readout_and_its_fields():
    Path("mine.py").write_text(EXAMPLE.read_text().replace('"readout.name": "nearest"', ""))
    arguments = ["--config=mine.py", "--config.readout.per_class=3"]
    with pytest.raises(UserError, match=r"there is no option --config\.readout\.per_class"):
        flags.parse(arguments, flags.flags.FlagValues())
    config = flags.parse([*arguments, "--config.readout.name=nearest"], flags.flags.FlagValues())
    assert build_blueprint(config).method.added_readouts[0].per_class == 3


class Vote(Readout):
    name, title = "vote", "Vote"

    def scores(self, method, state, features, task):
        return jnp.round(method.logits(state, features))


class Surrogate(Vote):
    surrogate = "primary"


class Adaptive(Surrogate):
    adaptive_attack = AdaptiveAttack(
        stages=lambda *_: {"blank": [lambda key, batch: 0 * batch.pixels]}
    )


def test_a_readout_without_a_gradient_is_attacked_through_another():
    plain, options = small(Single), AttackOptions(attacks="pgd", epsilon=0.15, steps=3)

    def attacked(readout):
        method = dataclasses.replace(plain, added_readouts=(readout,))
        arguments = history(plain)[1], digits(), 1, ["vote"], options
        rows = robustness.robust_accuracy(key(), method, *arguments)["vote"]
        return {name: row[0] for name, row in rows.items()}

    honest = attacked(Surrogate())
    assert attacked(Vote()) == honest and honest["worst"] < honest["clean"] - 10
    adapted = attacked(Adaptive())
    assert adapted["worst"] == adapted["blank"] < adapted["transfer"] == honest["worst"]


@pytest.mark.parametrize("name", ["er", "cil_qud", "cil_qud_plus", "openacl_plus", "icarl", "il2m"])
def test_an_override_of_predict_decides_the_main_readout_and_no_other(name):
    class Mine(METHODS[name]):
        def predict(self, state, pixels, task):
            return 1 - super().predict(state, pixels, task)

    method, task = small(METHODS[name]), digits().tasks[0].task
    state, pixels = initial(method), next(digits().test[0].batches(4)).pixels
    usual, mine = (all_scores(m, state, pixels, task) for m in (method, small(Mine)))
    usual[method.main_readout] = 1 - usual[method.main_readout]
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), mine, usual)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda scores: scores.argmax(1), "Mine.predict must give a score for each image"),
        (lambda scores: jnp.log(scores - scores.mean(1, keepdims=True)), "predict gives NaN"),
    ],
)
def test_a_faulty_override_of_predict_is_named(change, message):
    @register("mine")
    class Mine(Single):
        def predict(self, *arguments):
            return change(super().predict(*arguments))

    config = {"data": {"first_tasks": 2}, "model": {"name": "identity"}, "method": {"name": "mine"}}
    with pytest.raises(UserError, match=message):
        run(config, "run", progress=False)


def test_a_main_readout_that_the_method_does_not_list_is_refused():
    with pytest.raises(UserError, match="'negated', but its own_readouts are primary"):
        readouts_of(small(type("Mine", (METHODS["er"],), {"main_readout": "negated"})))


@pytest.mark.parametrize(
    ("scores", "fields", "message"),
    [
        (lambda features: features[:, :2], {}, "a score for each image and each of the 8 classes"),
        (lambda features: features - features.mean(0), {}, "depends on the other images"),
        (None, {"main_readout": "mien"}, "has no readout 'mien'; did you mean mine"),
        (None, {"readout__name": "class_means"}, "main_readout chooses among them"),
    ],
)
def test_a_faulty_readout_is_named(scores, fields, message):
    register("mine")(type("Mine", (Readout,), {"scores": lambda *given: scores(given[3])}))
    config = quick(online_config("single", ""), **SHORT, **{"readout__name": "mine"} | fields)
    with pytest.raises((UserError, AssertionError), match=message):
        testing.check_contract(config)


class Centres(Readout):
    key: str = "centres"
    fault: str = ""

    def init(self, method, state, width):
        return state.keeping(**{self.key: jnp.zeros((width, method.num_classes))})

    def fit(self, method, state, data):
        shape = (1,) if self.fault == "shape" else state.extras[self.key].shape
        doubles = np.full(shape, np.nan if self.fault == "nan" else 1, np.float64)
        return None if self.fault == "return" else state.keeping(**{self.key: doubles})

    def scores(self, method, state, features, task):
        return features @ state.extras[self.key]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"readout__key": "means"}, "keeps 'means' in the state, and so does the method"),
        ({"readout__fault": "shape"}, "the fit of the readout centres changed state"),
        ({"readout__fault": "return"}, "must return the state"),
        ({"readout__fault": "nan"}, "gives NaN after task 1"),
        ({}, ""),
    ],
)
def test_a_fit_may_give_doubles_but_may_not_spoil_the_run(fields, message):
    register("centres")(Centres)
    fields = SHORT | {"data__first_tasks": 1, "readout__name": "centres"} | fields
    config = quick(
        online_config("online_icarl" if "readout__key" in fields else "single", ""), **fields
    )
    with pytest.raises(UserError, match=message) if message else contextlib.nullcontext():
        run(config, "run", progress=False)
        assert open_run("run").state.extras["centres"].all()


@pytest.mark.parametrize("name", ["cem", "pooled", "robust_x"])
def test_a_name_that_the_results_use_is_refused(name):
    with pytest.raises(UserError, match=f"'{name}'"):
        register(name)(type("Mine", (Readout,), {}))


def test_only_the_methods_their_words_and_one_stored_key_name_a_particular_readout():
    files = (path.relative_to(ROOT / "ocl_jax") for path in (ROOT / "ocl_jax").rglob("*.py"))
    # A model folder has a discriminant of its own, which is no readout.
    outside = [path for path in files if path.parts[0] not in ("methods", "presets", "learner")]
    texts = {path: (ROOT / "ocl_jax" / path).read_text() for path in outside}
    named = re.compile(r"(?<![a-z])cem(?![a-z]|_attack)|discriminant", re.IGNORECASE)
    assert len(texts) > 100 and [str(p) for p, text in texts.items() if named.search(text)] == []
