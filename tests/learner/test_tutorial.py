"""Discovery, export, and the whole job as docs/own_images.md tells it."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ocl_jax import cli
from ocl_jax.errors import UserError
from ocl_jax.learner import Learner, discover
from tests.learner.pictures import write_classes, write_pile
from tests.support import ROOT

WITHOUT_US = """
import runpy, sys
sys.modules.update(ocl_jax=None, flax=None)
sys.argv.pop(0)
sys.path.insert(0, "deploy")
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def kinds(group, pile=(0, 1, 2, 5, 6, 6)):
    return {pile[int(Path(path).stem) // 15] for path in group.paths}


def test_new_classes_are_grouped_largest_first(learner, monkeypatch):
    write_pile("pile", [0, 1, 2, 5])
    for path in write_pile("more", [6], count=30).iterdir():
        path.rename(f"pile/{60 + int(path.stem)}.png")
    found = learner.discover("pile", "review")
    assert [(kinds(g), len(g.paths)) for g in found.groups] == [({6}, 30), ({5}, 15)]
    assert found.groups[0].similarities == sorted(found.groups[0].similarities, reverse=True)
    monkeypatch.setattr(discover, "MOST_IMAGES", 50)
    assert sorted(list(kinds(g)) for g in learner.discover("pile").groups) == [[5], [6]]


def test_a_pile_of_known_classes_has_nothing_new(learner, capsys):
    assert cli.main(["discover", "model", str(write_pile("pile", range(3), count=30))]) == 0
    assert "Nothing new" in capsys.readouterr().out
    assert [path.name for path in Path("review").iterdir()] == ["index.html"]


def test_scattered_strangers_are_not_called_nothing_new(learner, capsys):
    write_pile("pile", range(10, 14), count=1)
    write_pile("pile/more", range(20, 60), count=1)
    found = learner.discover("pile", fineness=4)
    assert (found.groups, len(found.flagged) > 40) == ([], True)
    assert 0 < len(found.worth_labeling) == len(set(found.worth_labeling)) <= discover.MOST_SINGLES
    assert cli.main(["discover", "model", "pile", "--fineness=4"]) == 0
    assert "Many are flagged as unknown" in capsys.readouterr().out


def test_discovery_can_be_made_coarser(learner):
    pile = write_pile("pile", [0, 1, 2, *range(5, 11)], count=6)
    assert (
        len(learner.discover(pile, fineness=0.25).groups) < len(learner.discover(pile).groups) == 6
    )


def test_a_second_look_of_a_labeled_class_is_neither_new_nor_unknown(learner):
    pile = write_pile("pile", [0, 1, 2, 5])
    learner.update(write_classes("white", {"cat": 5}, count=3), pile)
    assert learner.discover(pile).groups == []
    assert np.mean([p.score for p in learner.predict(write_pile("test", [5], seed=8))]) > 0.5


@pytest.mark.slow
def test_the_tutorial(capsys):
    page = "".join((ROOT / "docs" / n).read_text() for n in ("own_images.md", "model_folder.md"))
    first, second, third = re.findall(r"```sh\n(ocl-jax .*?)```", page, re.DOTALL)
    write_classes("january", {"cat": 0, "dog": 1})
    write_pile("pile", [0, 1, 5, 6])
    write_classes("february", {"owl": 2})
    Path("february.csv").write_text(
        "path,label\n" + "".join(f"february/owl/{n}.png,owl\n" for n in range(10))
    )
    for line in first.splitlines():
        assert cli.main(shlex.split(line)[1:]) == 0
    unknown = [
        line for line in Path("predictions.csv").read_text().splitlines() if '"true"' in line
    ]
    assert sum(int(re.search(r"\d+", line)[0]) >= 30 for line in unknown) == 30
    assert len(unknown) < 45

    rows = (
        f"{Path(p).absolute()},007\n" for p in Learner("model").discover("pile").groups[0].paths
    )
    Path("review/labels.csv").write_text("path,label\n" + "".join(rows))
    write_classes("test", {"cat": 0, "dog": 1}, seed=5)
    with pytest.raises(UserError, match="holds your labels"):
        Learner("model").discover("pile", "review")
    shutil.rmtree("january")
    *verbs, serve = map(shlex.split, second.splitlines())
    for words in verbs:
        assert cli.main(words[1:]) == 0
    assert Learner("model").classes == ("cat", "dog", "007", "owl")

    predictions = sorted(Learner("model").predict(serve[-1]), key=lambda p: p.path)
    command = [sys.executable, "-c", WITHOUT_US, *serve[1:]]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    served = [json.loads(line) for line in output.splitlines()]
    assert [(s["label"], s["unknown"]) for s in served] == [
        (p.label, p.unknown) for p in predictions
    ]
    assert [s["score"] for s in served] == pytest.approx([p.score for p in predictions], abs=1e-4)
    assert [s["top"][1][0] for s in served] == [p.top[1][0] for p in predictions]
    assert [s["label"] for s in served].count("007") >= 15

    assert cli.main(["update", "model", "--rollback"]) == 0
    assert "back at update 2" in capsys.readouterr().out
    assert Learner("model").classes == ("cat", "dog", "007")

    (block,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    names = {}
    exec(block, names)
    assert len(names["groups"]) == 1

    learner = Learner("model")
    for line in third.replace("3f2a9c41", learner.images("dog")[0].id[:8]).splitlines():
        assert cli.main(shlex.split(line, comments=True)[1:]) == 0
    assert learner.counts() == {"pet": 18}
