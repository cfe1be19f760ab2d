"""Each benchmark that needs no PyTorch runs in miniature, and prints its last row.

`test_accelerators.py` has those for accelerators.
"""

import importlib
import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from ocl_jax.data import load_dataset
from ocl_jax.presets import offline_config
from ocl_jax.training import run
from tests.support import QUICK_COMPILER, ROOT
from tests.tiny_backbones import write_dinov2

pytestmark = pytest.mark.slow

MODULES = {
    file.stem: ".".join(file.relative_to(ROOT).with_suffix("").parts)
    for file in (ROOT / "benchmarks").rglob("*.py")
    if "__main__" in file.read_text()
}
COMMANDS = {
    "bit_flips": (["--flips=1", "--only=results.json"], "Changed bit in"),
    "model_bit_flips": (["--flips=1"], "File"),
    "kills": (["--kills=1"], "with 0 faults"),
    "model_kills": (["--kills=1"], "Command"),
    "fuzz": (["--seconds=0.1", "tables"], "tables"),
    "query_scale": (["--images=10000"], r"10,000 +10,000"),
    "xla_limits": ([], "ms on"),
    "paper_steps": (["--config=configs/cil_qud.py", "--steps=1"], "peak memory"),
}
NEED_PYTORCH = """against_avalanche against_script attack_agreement avalanche_run peer_script
    pretrained_agreement speed whole_run"""
OTHERS = "twin_agreement compile_check compile_table first_half_hour first_steps"


@pytest.fixture
def script(monkeypatch, capsys, tmp_path):
    """Calls a script's `main` with other constants, and returns what it printed."""
    monkeypatch.chdir(tmp_path)

    def call(name, *arguments, **constants):
        module = importlib.import_module(MODULES[name])
        for constant, value in constants.items():
            monkeypatch.setattr(module, constant, value)
        monkeypatch.setattr(module, "prepare", lambda: None, raising=False)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        module.main()
        return capsys.readouterr().out

    return call


@pytest.fixture
def backbone(monkeypatch, tmp_path):
    """A tiny backbone as the default, and noisy colours in place of CIFAR-100."""
    rng, labels = np.random.default_rng(0), np.arange(3000) % 100
    colours = rng.integers(0, 200, (100, 2, 2, 3)).repeat(4, 1).repeat(4, 2)
    x, test_x = (colours[labels] + rng.integers(0, 50, (2, 3000, 8, 8, 3))).astype(np.uint8)
    np.savez(tmp_path / "data.npz", x_train=x, y_train=labels, x_test=test_x, y_test=labels)
    data = load_dataset("custom", str(tmp_path / "data.npz"))
    for module in ("banks", "own_images_cost"):
        monkeypatch.setattr(f"benchmarks.learner.{module}.load_dataset", lambda *_: data)
    folder = str(write_dinov2(tmp_path / "tiny"))
    monkeypatch.setattr("ocl_jax.learner.updating.update.DEFAULT_BACKBONE", folder)
    return folder


def test_no_script_is_forgotten():
    known = {*COMMANDS, *NEED_PYTORCH.split(), *OTHERS.split()}
    known |= {name.removeprefix("test_") for name in globals()}
    assert MODULES.keys() <= known


@pytest.mark.parametrize("name", COMMANDS)
def test_a_script_as_a_command(name, tmp_path):
    arguments, expected = COMMANDS[name]
    command = [sys.executable, "-m", MODULES[name], *arguments]
    quick = os.environ | QUICK_COMPILER | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=tmp_path, env=quick, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(expected, done.stdout)


def test_scaling(script):
    assert re.search(r"\| Tiny \| \d", script("scaling", _CASES={"Tiny": (320, 16, 32)}))


def test_pack(script, tmp_path):
    images, labels = (
        np.random.default_rng(0).integers(256, size=(300, 32, 32, 3), dtype="u1"),
        np.arange(300) % 100,
    )
    np.savez(
        "all.npz", x_train=images, y_train=labels, x_test=images[:200, ::-1], y_test=labels[:200]
    )
    script("pack", "carried", "--data=all.npz", TRAINING_IMAGES_A_CLASS=1)
    part = load_dataset("cifar100", "carried/cifar100_part")
    assert np.array_equal(part.train.images, images[:100])
    assert np.array_equal(part.test.labels, labels[:200])


def test_pool_likeness(script):
    noise, labels = (
        np.random.default_rng(0).integers(200, size=(3, 160, 32, 32, 3)),
        np.arange(150) % 2,
    )
    for name, x in zip(
        "abc", (noise * np.reshape([1, 1, 0.5], (3, 1, 1, 1, 1))).astype("u1"), strict=True
    ):
        np.savez(name, x_train=x[:150], y_train=labels, x_test=x[150:], y_test=labels[:10])
    printed = script("pool_likeness", *(f"custom={name}.npz" for name in "abc"))
    alike, darker = map(int, re.findall(r"(\d+)%", printed))
    assert alike < 70 and darker > 95


def test_head_or_features(script):
    config = offline_config("il2m", "digits")
    config.data.first_tasks = 2
    accuracy = run(config, "run", progress=False)["metrics"]["pooled_acc"]
    assert f"| il2m | {accuracy:.1f} |" in script("head_or_features", "run")


def test_own_images(script, backbone):
    printed = script("own_images", "--split=tuning", "--seeds=1", "--backbone", backbone, UPDATES=1)
    assert "| Groups when nothing is new |" in printed


def test_own_images_backbones(script, backbone):
    assert f"`{backbone}` | 8 |" in script("own_images_backbones", SIZES={backbone: (8,)})


def test_own_images_cost(script, backbone):
    sizes = {"PILE": 20, "PHOTOGRAPHS": 10, "PREDICTED": 100}
    assert "over 100 images" in script("own_images_cost", BACKBONES=[backbone], **sizes)


@pytest.fixture
def shop(tmp_path):
    rng = np.random.default_rng(0)
    for label, colour in enumerate(rng.integers(0, 200, (81, 3))):
        for part in ("train", "test"):
            (folder := tmp_path / "shop" / part / f"class_{label}").mkdir(parents=True)
            for number in range(12):
                pixels = (colour + rng.integers(0, 50, (8, 8, 3))).astype(np.uint8)
                Image.fromarray(pixels).save(folder / f"{part}_{label}_{number}.jpg")
    return tmp_path / "shop"


def test_groceries(script, backbone, shop):
    assert "Wrong labels among the suspects" in script("groceries", shop, "--seeds=1")


def test_piles(script, backbone, shop):
    assert "baseline: new classes found" in script("piles", "groceries", shop, "--seeds=1")


@pytest.fixture
def signs(tmp_path):
    rng = np.random.default_rng(0)
    for label, colour in enumerate(rng.integers(0, 200, (43, 3))):
        (folder := tmp_path / "signs" / f"{label:05}").mkdir(parents=True)
        for track, frame in np.ndindex(7, 4):
            pixels = (colour + rng.integers(0, 50, (8, 8, 3))).astype(np.uint8)
            Image.fromarray(pixels).save(folder / f"{track:05}_{(0, 12, 20, 28)[frame]:05}.ppm")
    return tmp_path / "signs"


def test_signs(script, backbone, signs):
    assert "token: accuracy with the pile" in script("signs", signs, "--seeds=1", NEW_IMAGES=15)


def test_adapted_signs(script, backbone, signs):
    fields = {"model.pretrained": backbone, "method.random_features": 50, "method.epochs": 1}
    arguments = signs, "--seeds=1", "--fields", json.dumps(fields)
    assert "ranpac,adapted: accuracy" in script("adapted_signs", *arguments, SIDE=8, TRAIN=3)
