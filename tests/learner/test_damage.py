"""Damage to a model folder or its cache is noticed, and the remedy that is named works."""

import contextlib
import json
import os
import shutil
import sqlite3
import zlib
from pathlib import Path

import numpy as np
import pytest

from ocl_jax import cli
from ocl_jax.data.feature_cache import FeatureCache
from ocl_jax.errors import UserError
from ocl_jax.learner import Learner
from ocl_jax.learner.storage.folder import Folder
from tests.learner.pictures import snapshot, write_classes, write_pile


def flip(path, byte):
    content = bytearray(path.read_bytes())
    content[byte] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: os.truncate(path, 300),
        lambda path: flip(path, path.read_bytes().rindex(b'["cat"') + 2),
        Path.unlink,
    ],
)
def test_a_damaged_index_names_both_ways_back(learner, damage):
    first, pile = snapshot("model"), write_pile("pile", [0], count=1)
    learner.update(false_alarm_rate=0.3)
    second = snapshot("model")
    damage(Path("model/model.json"))
    remedy = "; copy model.backup.json to model.json for update 2, or --rollback for update 1"
    with pytest.raises(UserError, match=remedy):
        learner.predict(pile)
    shutil.copytree("model", "other")
    shutil.copy("other/model.backup.json", "other/model.json")
    assert snapshot("other") == second
    assert learner.rollback() == 1
    assert snapshot("model") == first

    damage(Path("model/model.json"))
    with pytest.raises(UserError, match=r"to model.json for update 1$"):
        learner.rollback()


@pytest.mark.parametrize(
    "change", [{"report": {"labeled": 1}}, {"classes": [None]}, {"novelty_threshold": 10**400}]
)
def test_an_index_without_a_checksum_may_lack_anything(learner, change):
    (entry,), index = Folder(Path("model")).history(), Path("model/model.json")
    index.write_text(json.dumps({"format_version": 1, "updates": [entry | change]}))
    with pytest.raises(UserError, match=r"model\.json is damaged"):
        Learner("model").predict(write_pile("pile", [0], count=1))


def test_a_damaged_backup_harms_nothing_and_is_written_again(learner):
    os.truncate("model/model.backup.json", 300)
    shutil.copytree("model", "both")
    learner.update(false_alarm_rate=0.3)
    assert Path("model/model.backup.json").read_bytes() == Path("model/model.json").read_bytes()
    os.truncate("both/model.json", 300)
    with pytest.raises(UserError, match=r"model.json is damaged: .*; restore it from a copy"):
        Learner("both").rollback()


def test_a_rollback_is_advised_only_where_it_helps(learner):
    learner.update(write_classes("a", {"cat": 0}, count=1, seed=5))
    old, new = (Path("model/arrays", e["files"]["state"]) for e in Folder(Path("model")).history())
    for path in (old, new):
        flip(path, -1)
    with pytest.raises(UserError, match=r"restore it from a copy of the folder$"):
        learner.predict("a")
    with pytest.raises(UserError, match=f"cannot go back to update 1: .*{old.name} is damaged"):
        learner.rollback()
    flip(old, -1)
    with pytest.raises(UserError, match=r"or roll the model back$"):
        learner.predict("a")
    assert learner.rollback() == 1


@pytest.mark.parametrize("damage", [lambda path: flip(path, -14), Path.unlink])
def test_a_damaged_image_is_named_and_can_be_removed(learner, damage):
    stored = Path(learner.images("cat")[0].path)
    damage(stored)  # The byte is in a checksum that decoding passes over.
    with pytest.raises(UserError, match=f"{stored.name} is damaged .* --image {stored.name[:8]}"):
        learner.update(finetune_epochs=1)
    learner.remove(images=stored.name[:8])
    assert learner.update(finetune_epochs=1).number == 3


def test_readers_change_nothing_and_a_page_shows_no_damaged_image(learner, caplog):
    for path in Path("model/images").iterdir():
        flip(path, -14)
    Path("model/.lock").unlink()
    write_pile("pile", [0, 4], count=10)
    before = {path: path.stat().st_mtime_ns for path in [Path("model"), *Path("model").rglob("*")]}
    for command in ("predict model pile", "discover model pile", "update model --history"):
        assert cli.main(command.split()) == 0
    assert {path: path.stat().st_mtime_ns for path in before} == before
    assert "Damaged or missing, so not on the page" in caplog.text


@pytest.mark.parametrize(
    "change",
    [
        "key = x'03'",
        "data = NULL",
        "data = 7",
        f"key = x'03', crc = {zlib.crc32(np.ones(2, '<f4').tobytes())}",  # As release 0.1.0's.
    ],
)
def test_the_cache_gives_no_image_the_features_of_another(change, monkeypatch, tmp_path):
    monkeypatch.setenv("OCL_JAX_CACHE", str(tmp_path))
    with contextlib.closing(FeatureCache("digest", 8)) as cache:
        cache.put({b"\1": np.zeros(2), b"\2": np.ones(2)})
        with contextlib.closing(sqlite3.connect(*tmp_path.rglob("*.sqlite"))) as file, file:
            file.execute(f"UPDATE features SET {change} WHERE key = x'02'")
        assert cache.get([b"\1", b"\2", b"\3"]).keys() == {b"\1"}
        cache.put({b"\3": np.full(2, 3)})
        assert cache.get([b"\3"])[b"\3"].tolist() == [3, 3]


def test_a_cache_whose_schema_is_damaged_is_given_up(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("OCL_JAX_CACHE", str(tmp_path))
    FeatureCache("digest", 8).close()
    (path,) = tmp_path.rglob("*.sqlite")
    path.write_bytes(path.read_bytes().replace(b"CREATE TABLE", b"CREATE \xd4ABLE"))
    assert FeatureCache("digest", 8).get([b"\1"]) == {}
    assert "without the feature cache" in caplog.text


@pytest.mark.parametrize("out", ["loop", "loop/below"])
def test_an_out_that_is_a_loop_of_links_is_refused(learner, out, capsys):
    Path("loop").symlink_to("loop")
    write_pile("pile", [0], count=1)
    assert cli.main(["predict", "model", "pile", "--out", out]) == 1
    assert f"cannot use {out}: Too many levels" in capsys.readouterr().err
    for write in (learner.export, lambda out: learner.discover("pile", out)):
        with pytest.raises(UserError, match="Too many levels"):
            write(out)


@pytest.mark.parametrize("name", ["study [2] *?", "~héron 猫%s", os.fsdecode(b"latin\xe9")])
def test_any_spelling_of_a_path_works(name, backbone, monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("OCL_JAX_CACHE", str(tmp_path / name / "cache"))
    model, labeled = f"{name}/model", str(write_classes(f"{name}/a", {"cat": 0, "dog": 1}, 1))
    assert cli.main(["update", model, "--labeled", labeled, "--backbone", backbone]) == 0
    before = snapshot(model)
    for verb, *rest in [
        ("update", "--labeled", str(write_classes(f"{name}/b", {"cat": 0}, 1, seed=1))),
        ("predict", labeled, "--out", f"{name}/p.csv"),
        ("discover", labeled, "--out", f"{name}/review"),
        ("update", "--history"),
        ("update", "--rollback"),
    ]:
        assert cli.main([verb, model, *rest]) == 0
    assert snapshot(model) == before
    assert "without the feature cache" not in caplog.text
