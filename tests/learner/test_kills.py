"""Kills, repeats and rivals lose nothing of a model folder or of its predictions."""

import concurrent.futures
import itertools
import os
import shutil
import threading
from pathlib import Path
from unittest import mock

from hypothesis import example, given, settings
from hypothesis import strategies as st

from ocl_jax import cli
from ocl_jax.errors import UserError
from ocl_jax.learner import Learner
from ocl_jax.learner.storage.folder import Folder
from ocl_jax.learner.storage.model import Model
from ocl_jax.learner.updating import update
from ocl_jax.learner.writing import predictions_file
from tests.learner.pictures import picture, save, snapshot, write_classes, write_pile


class Killed(BaseException):
    pass


def is_killed(command, steps):
    """Runs a command, which dies before a renaming or a deletion once it has made `steps`."""
    count = itertools.count()

    def mortal(step):
        def attempt(path, *arguments, **options):
            is_scrap = path.name.startswith(".") and not arguments  # A writer's lock, deleted.
            if not is_scrap and next(count) == steps:
                raise Killed
            return step(path, *arguments, **options)

        return attempt

    with mock.patch.multiple(Path, replace=mortal(Path.replace), unlink=mortal(Path.unlink)):
        try:
            command()
        except Killed:
            return True
    return False


def outcome(name):
    """A model's history without the times, and the names of its files."""
    return [entry | {"time": ""} for entry in Folder(Path(name)).history()], snapshot(name).keys()


def test_a_rollback_that_is_killed_at_any_step_and_repeated_undoes_one_update(learner):
    learner.update(false_alarm_rate=0.3)
    wanted = snapshot("model")
    learner.update(write_classes("a", {"ant": 3}, count=1))
    for steps in itertools.count():
        copy = Learner(shutil.copytree("model", f"copy{steps}"))
        if not is_killed(copy.rollback, steps):
            break
        assert copy.rollback() == 2
        assert snapshot(f"copy{steps}") == wanted
    assert steps == 6  # Two indexes twice, a state and an image.
    assert copy.rollback() == 1


def test_the_rollback_command_skips_the_shutdown_in_which_a_kill_could_meet_it(learner, capsys):
    learner.update(false_alarm_rate=0.3)
    command = ["ocl-jax", "update", "model", "--rollback"]
    with mock.patch("sys.argv", command), mock.patch("os._exit") as leave:
        cli.main()
    leave.assert_called_once_with(0)
    assert capsys.readouterr().out == "The model is back at update 1.\n"


def test_any_sequence_of_updates_rollbacks_and_kills_leaves_a_whole_model(monkeypatch, backbone):
    monkeypatch.setattr("ocl_jax.learner.storage.folder.ROLLBACKS", 2)
    monkeypatch.setattr("os.fsync", lambda _: None)
    checked = update.checked_backbone(backbone, update.read(backbone), frozen=True, image_size=0)
    monkeypatch.setattr(update, "checked_backbone", lambda *_, **__: checked)  # For speed.
    first = {"labeled": write_classes("first", {"cat": 0, "dog": 1}, count=1)}
    deliveries = [
        {"labeled": write_classes("swapped", {"cat": 1, "dog": 0}, count=1)},
        first,
        {"labeled": write_classes("more", {"cat": 0, "dog": 1}, count=1, seed=1)},
        {"unlabeled": write_pile("pile", [0], count=2)},
        {"false_alarm_rate": 0.3},
    ]
    kill = st.tuples(st.integers(0, 7), st.booleans())  # When, and whether it is repeated.
    step = st.tuples(st.sampled_from([*deliveries, None, None]), kill)  # None is a rollback.
    numbers, seen = itertools.count(), set()

    def perform(name, delivery):
        try:
            Learner(name).update(**delivery) if delivery else Learner(name).rollback()
        except UserError as error:
            assert any(map(str(error).count, ("no model", "no earlier", "back only", "give lab")))

    @settings(derandomize=True, database=None, deadline=None, max_examples=12)
    @example(0, [(deliveries[0], (4, False)), (None, (1, False)), (None, (2, True))])
    @given(st.integers(0, 9), st.lists(step, min_size=4, max_size=8))
    def survives(first_kill, steps):
        name = f"model{next(numbers)}"
        Path(name).mkdir()
        for delivery, (moment, repeats) in [(first, (first_kill, True)), *steps]:
            unbroken = shutil.copytree(name, f"unbroken{next(numbers)}")
            perform(unbroken, delivery)
            before = outcome(name)[0]
            if killed := is_killed(lambda: perform(name, delivery), moment):  # noqa: B023
                now = outcome(name)[0]
                assert now in (before, outcome(unbroken)[0])
                seen.add((bool(delivery), now == before))
                if repeats:
                    perform(name, delivery)
            if repeats or not killed:
                assert outcome(name) == outcome(unbroken)
            folder = Folder(Path(name))
            for entry in (entry for entry in folder.updates() if "files" in entry):
                memory = Model.load(folder, entry).examples
                assert all(map(folder.has_image, memory[memory.labeled].key_list()))

    survives()
    assert len(seen) == 4  # Updates and rollbacks, each before and after its commit.


def test_an_update_that_skipped_a_known_image_is_still_a_repeat(learner):
    write_classes("a", {"cat": 0}, count=1, seed=5)
    for name in ("dog", "owl"):
        save(picture(0, 0), f"a/{name}/0.png")
    assert len(learner.update("a").skipped) == 2
    assert learner.update("a").repeat


def test_writers_that_finish_together_leave_one_whole_file():
    together = threading.Barrier(4, timeout=60)

    def predict(name):
        with predictions_file.writing(Path("out/p.csv"), top=1) as write:
            for _ in range(1000):
                write([name])
            together.wait()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for _ in range(5):
            list(pool.map(predict, "abcd"))
            _, *rows = Path("out/p.csv").read_text().splitlines()
            assert (len(rows), len(set(rows)), os.listdir("out")) == (1000, 1, ["p.csv"])  # noqa: PTH208
