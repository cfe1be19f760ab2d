"""Methods on unequal, blurry and domain-incremental tasks, and a scenario of the user's own."""

import contextlib
import dataclasses
import json
import signal
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

from ocl_jax import _formats, cli, losses, testing
from ocl_jax.configuration.blueprint import build_blueprint
from ocl_jax.configuration.config import complete
from ocl_jax.data import ImageSet, Scenario, ScenarioBuilder, load_dataset
from ocl_jax.data.scenarios.scenario import stages
from ocl_jax.errors import UserError
from ocl_jax.evaluation.clean import evaluate
from ocl_jax.experiments import local
from ocl_jax.methods import CILQUD, ER, METHODS, OfflineMethod, OpenACL
from ocl_jax.methods.online import distillmatch
from ocl_jax.presets import offline_config, online_config
from ocl_jax.reporting.summary import closing_table
from ocl_jax.training import learn_task, open_run, register, run
from tests.learner.pictures import write_classes
from tests.support import ROOT, initial, key, quick, small, split_digits, trial

pytestmark = pytest.mark.usefixtures("own_code")
QUERYING = ["cil_qud", "rcil_qud", "cil_qud_plus", "rcil_qud_plus"]
SIZES = (5, 1, 3)
UNEQUAL = {"num_classes": 9, "num_tasks": 3, "task_sizes": SIZES}


def final_accuracies(method, state, scenario):
    last = scenario.tasks[-1].task
    pairs = zip(scenario.test, scenario.tasks, strict=True)
    return [evaluate(method, state, images, data.task, last).accuracy for images, data in pairs]


@pytest.mark.parametrize("cls", [OpenACL, ER, CILQUD])
@pytest.mark.slow
def test_tasks_of_5_1_and_3_classes_keep_the_contract_and_compile_no_more_than_equal_ones(cls):
    method = small(cls, class_il=True, **UNEQUAL)
    scenario = split_digits(task_sizes=SIZES, validation_fraction=0.2)
    unequal = testing.Trial(method, scenario.tasks)
    for clause in testing.CLAUSES:
        clause(unequal)
    assert unequal.cold_compilations == trial(small(cls)).cold_compilations[:3]
    assert np.average(final_accuracies(method, unequal.states[-1], scenario), weights=SIZES) > 60


@pytest.mark.parametrize("name", ["independent", "online_icarl"])
def test_methods_with_a_part_for_each_task_learn_unequal_ones(name):
    method, scenario = small(METHODS[name], **UNEQUAL), split_digits(task_sizes=SIZES)
    state = initial(method)
    for data in scenario.tasks:
        state = learn_task(method, state, data)
    assert min(final_accuracies(method, state, scenario)) > 70


def test_distillmatch_distils_within_each_unequal_task_by_its_share_of_the_classes():
    logits, teacher = np.random.default_rng(0).normal(size=(2, 4, 9)).astype(np.float32)
    first = losses.consistency(logits[:, :5] / 2, teacher[:, :5] / 2)  # One class has no drift.
    found = distillmatch.task_distillation(jnp.array(logits), teacher, jnp.ones(4, bool), 2, SIZES)
    assert float(found) == pytest.approx(5 / 9 * float(first), rel=1e-5)


def config_of(name, words="class_il", **fields):
    make = offline_config if issubclass(METHODS[name], OfflineMethod) else online_config
    return complete(quick(make(name, words), **fields))


@pytest.mark.parametrize(
    ("fields", "refused"),
    [
        ({"data__task_sizes": SIZES}, {"dmc": "each task needs two"}),
        (
            {"data__unlabeled": "current"},
            dict.fromkeys(QUERYING, "queries one pool"),
        ),
        (
            {"data__blur": 0.2},
            {
                "online_icarl": "picks a class's exemplars once",
                "distillmatch": "its oracle tells",
                "openacl_free": "measures a class's mean once",
                "independent": "gives each class to one network",
                "dmc": "must know different classes",
                **dict.fromkeys(["lwf_mc", "lwf_mcmb", "icarl"], "from its teacher alone"),
                **dict.fromkeys(
                    [*QUERYING, "vanilla", "vanilla_auxiliary", "robust_vanilla", "il2m"],
                    "stores a class's images once",
                ),
            },
        ),
    ],
    ids=["unequal", "current", "blurry"],
)
def test_every_method_takes_a_scenario_or_says_why_not(fields, refused):
    digits = load_dataset("digits")
    for name in METHODS:
        config = config_of(name, "" if name == "independent" else "class_il", **fields)
        reason = refused.get(name)
        with pytest.raises(UserError, match=reason) if reason else contextlib.nullcontext():
            build_blueprint(config, load=lambda *_, **__: digits)


def test_task_il_and_learn_task_refuse_classes_that_recur():
    with pytest.raises(UserError, match="add the config word class_il"):
        build_blueprint(config_of("er", "task_il", data__blur=0.1))
    with pytest.raises(UserError, match="CILQUD cannot take"):
        learn_task(small(CILQUD), None, split_digits(blur=0.1).tasks[0])


def test_blurry_boundaries_spare_even_plain_fine_tuning_its_forgetting():
    method, first = small(METHODS["single"], class_il=True, updates_per_batch=2), []
    for scenario in (split_digits(), split_digits(blur=0.4)):
        state = initial(method)
        for data in scenario.tasks:
            state = learn_task(method, state, data)
        first.append(final_accuracies(method, state, scenario)[0])
    assert first[0] < 25 and first[1] > 60


def test_openacl_keeps_a_recurring_classs_proxy_and_still_renews_the_free_ones():
    method, data = small(OpenACL), split_digits(blur=0.2).tasks[1]
    before = initial(method)
    after, figures = method.begin_task(key(), before, data)
    moved = (before.params["head"] != after.params["head"]).any(1)
    assert moved.tolist() == [False] * 8 + [True] * 2 and "assignment_precision" not in figures


@pytest.fixture
def domains():
    """The digits 0 to 3 as they are, and 1 to 4 in negative without a test part."""
    data = load_dataset("digits")
    parts = {"": data.train, "test_": data.test}
    plain = {
        prefix + name: getattr(part, name)[part.labels < 4]
        for prefix, part in parts.items()
        for name in ("images", "labels")
    }
    rows = np.isin(data.train.labels, range(1, 5))
    negative = {"images": 255 - data.train.images[rows], "labels": data.train.labels[rows]}
    for name, arrays in {"plain": plain, "in negative": negative}.items():
        Path("data", name).mkdir(parents=True)
        np.savez(Path("data", name, "images.npz"), **arrays)
    return {"data__path": "data", "data__domains": "plain,in negative", "method__epochs": 3}


def test_each_domains_folder_is_a_task_and_replay_keeps_the_first(domains):
    results = {
        name: run(config_of(name, "custom,class_il", **domains), name, progress=False)
        for name in ("er", "single")
    }
    assert results["er"]["class_names"] == list("01234")
    assert results["er"]["task_classes"] == [list("0123"), list("1234")]
    (replayed, new), (forgotten, _) = (results[name]["accuracy_matrix"][-1] for name in results)
    assert min(replayed, new) > 80 > 50 > forgotten
    table = closing_table(results["er"])
    assert "2 domains, Domain-IL" in table and "in negative" in table
    test = load_dataset("digits").test
    assert set(open_run("er").predict(255 - test.images[test.labels == 4][:3])) == {"4"}
    by_name = build_blueprint(
        config_of("er", "custom,class_il", **domains | {"data__domains": "all"})
    )
    assert by_name.scenario.task_names == ["in negative", "plain"]
    assert by_name.fingerprints["data"] != results["er"]["data"]["fingerprints"]["data"]


def test_domains_are_found_as_unpacked_and_renaming_a_class_makes_another_run(caplog):
    for domain, cat in (("s10", "cat"), ("s2", "Cat")):
        write_classes(f"data/wrapper/{domain}", {cat: 0, "dog": 1}, count=5)
    Path("data/wrapper/s2_test.txt").touch()
    config = config_of("er", "custom,class_il", data__path="data", data__domains="all")
    with pytest.raises(UserError, match=r"ignore=s2_test\.txt"):
        build_blueprint(config)
    config["data"]["ignore"] = "s2_test.txt"
    before = build_blueprint(config)
    assert before.scenario.task_names == ["s2", "s10"] and len(before.scenario.class_names) == 3
    assert "'cat' and 'Cat' are two classes" in caplog.text
    Path("data/wrapper/s2/Cat").rename("data/wrapper/s2/cat")
    assert build_blueprint(config).name != before.name


def test_cil_qud_tells_pools_of_one_length_apart():
    first, second = split_digits().tasks[:2]
    negative = dataclasses.replace(second.pool, sources=(255 - second.pool.sources[0],))
    with pytest.raises(UserError, match="queries one pool"):
        small(CILQUD).check([first, dataclasses.replace(second, pool=negative)])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"data__domains": "plian"}, "no folder for the domain 'plian'; did you mean plain"),
        ({"data__domains": "plain,plain"}, "twice"),
        ({"data__path": "data/plain", "data__domains": "all"}, "a folder for each domain"),
        ({"data__path": "nowhere"}, "No such file"),
        ({"data__task_sizes": (2, 2)}, "task_sizes does not go with domains"),
    ],
)
def test_bad_domains_are_refused(domains, fields, message):
    with pytest.raises(UserError, match=message):
        build_blueprint(config_of("er", "custom,class_il", **domains | fields))


def images(*labels, side=1):
    return ImageSet.of(np.zeros((len(labels), side, side, 3), np.uint8), labels)


def test_a_scenario_numbers_its_classes_by_arrival_and_hides_the_unlabeled_images_labels():
    scenario = Scenario(
        class_names=["unused", "b", "a", "c"],
        labeled=[images(2, 2), images(3, 1)],
        test=[images(2), images(1)],
        unlabeled=images(2, 0, 1, 2),
    )
    assert scenario.class_names == ("a", "b", "c") and scenario.class_tasks.tolist() == [0, 1, 1]
    assert scenario.tasks[1].labeled.labels.tolist() == [2, 1]
    assert {*scenario.tasks[0].pool.labels, *scenario.tasks[1].stream.labels} == {-1}
    assert [data.stream.labels.tolist() for data in stages(scenario, oracle=True)] == [
        [1, 2],
        [1, 0],
    ]
    assert dataclasses.replace(scenario, first_tasks=1).class_names == scenario.class_names


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"test": [images(0)]}, "test must be a list of one ImageSet for each task"),
        ({"labeled": [np.zeros(1)] * 2}, "labeled must be a list of one ImageSet"),
        ({"labeled": [images(0), images()]}, "task 2 has no labeled image"),
        ({"labeled": [images(0), images(2)]}, "labeled images of task 2 must be from 0 to 1"),
        ({"test": [images(1), images(1)]}, "test images of task 1 have the class 'b', which no"),
        ({"validation": [images(1), images(0)]}, "validation images of task 1 have the class 'b'"),
        ({"unlabeled": images(-1, side=2)}, "unlabeled images do not all have the first task's"),
        ({"first_tasks": 3}, "there are 2 tasks"),
    ],
)
def test_sets_that_do_not_fit_together_are_refused(fields, message):
    sets = [images(0), images(1)]
    with pytest.raises(UserError, match=message):
        Scenario(**{"class_names": "ab", "labeled": sets, "test": sets} | fields)


@pytest.mark.slow
def test_the_example_is_stopped_continued_swept_tuned_and_reported(monkeypatch, capsys):
    text = (ROOT / "examples/my_scenario.py").read_text()
    Path("mine.py").write_text(text.replace('{"scenario.', '{"model.name": "quick", "scenario.'))
    mine = ["--config=mine.py", "--config.method.epochs=2"]
    with monkeypatch.context() as patch:
        signalled = contextlib.nullcontext([signal.SIGTERM])
        patch.setattr("ocl_jax.training.signals.deferred", lambda: signalled)
        for _ in range(5):
            assert cli.main(["train", *mine, "--config.scenario.turns=2", "--workdir=a"]) == 143
    assert cli.main(["train", *mine, "--config.scenario.turns=2", "--workdir=a"]) == 0
    assert "2 tasks, Class-IL, the scenario rotations" in capsys.readouterr().out

    def in_this_process(jobs, _):
        for job in jobs:
            assert cli.main(["train", *job.arguments, f"--workdir={job.place}"]) == 0
            yield job, ""

    monkeypatch.setattr(local, "run", in_this_process)
    monkeypatch.setattr(local, "find_slots", lambda _: [])
    grid = [*mine, "--config.scenario.turns=2", "--tune.method.learning_rate=0,0.05"]
    assert cli.main(["sweep", *grid, "--seeds=0"]) == 0
    found = [json.loads(path.read_text()) for path in Path("runs").glob("*/results.json")]
    (swept,) = [one for one in found if one["config"]["data"]["evaluate_on"] == "test"]
    stopped = json.loads(Path("a/results.json").read_text())
    assert swept["accuracy_matrix"] == stopped["accuracy_matrix"]
    assert min(swept["accuracy_matrix"][-1]) > 60 and len(found) == 3
    assert {one["data"]["evaluated_images"][0] for one in found} == {144, 285}
    capsys.readouterr()
    for arguments in (grid, []):
        assert cli.main(["report", "runs", *arguments]) == 0
        report = capsys.readouterr().out
        assert "the scenario rotations" in report and "missing" not in report
    assert cli.main(["evaluate", "a", "--attacks=none", "--config=mine.py"]) == 0
    assert f"{stopped['metrics']['acc']:.1f}" in capsys.readouterr().out


def test_a_report_finds_unequal_tasks_and_a_run_of_release_0_1_0_keeps_its_equal_ones(capsys):
    fields = {"data__all_classes": True, "data__num_tasks": 3, "method__epochs": 1}
    new = run(config_of("single", **fields), "new", progress=False)
    assert list(map(len, new["task_classes"])) == [4, 3, 3]
    Path("mine.py").write_text(
        "from ocl_jax.presets import online_config\n"
        "get_config = lambda: online_config('single', 'class_il', {'': {'model.name': 'quick'}})"
    )
    options = [f"--config.{name.replace('__', '.')}={value}" for name, value in fields.items()]
    assert cli.main(["report", "new", "--config=mine.py", *options]) == 0
    report = capsys.readouterr().out
    assert "3 tasks of 4 + 3 + 3 classes" in report and "missing" not in report
    assert "ACC of all images" in report and "of all test images" in closing_table(new)

    old = build_blueprint(config_of("single", **fields, data__classes_per_task=3))
    stored = {"format_version": 1, "config": old.spec.stored(), "fingerprints": old.fingerprints}
    del stored["config"]["data"]["task_sizes"]
    Path("old").mkdir()
    _formats.write_json(Path("old/run.json"), stored)
    assert cli.main(["train", "--workdir=old"]) == 0
    assert list(map(len, open_run("old").results["task_classes"])) == [3, 3, 3]


def changed_scenario(change):
    register("changed")(
        type("Changed", (ScenarioBuilder,), {"build": lambda _, x, seed: change(x)})
    )
    return config_of("single", method__epochs=1, data__first_tasks=2) | {
        "scenario": {"name": "changed"}
    }


def copied(images):
    return ImageSet.of(images.take(np.arange(len(images))).images, images.labels)


@pytest.mark.parametrize(
    "fields",
    [
        lambda usual: {"test": usual.labeled},
        lambda usual: {"test": [copied(usual.labeled[0]).select([3]), *usual.test[1:]]},
        lambda usual: {"unlabeled": copied(usual.test[2])},
        lambda usual: {"validation": usual.test},
        lambda usual: {"unlabeled": usual.novel},
    ],
)
def test_a_scenario_that_learns_from_its_test_images_is_refused(fields):
    with pytest.raises(UserError, match="test images of the scenario are also among"):
        build_blueprint(changed_scenario(lambda x: dataclasses.replace(x, **fields(x))))


def test_a_task_without_test_images_is_named_in_the_result():
    def untested(usual):
        return dataclasses.replace(
            usual, test=[usual.test[0], usual.test[1].select(slice(0)), *usual.test[2:]]
        )

    results = run(changed_scenario(untested), "run", progress=False)
    assert "Task 2 has no test images" in closing_table(results)
