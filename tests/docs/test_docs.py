"""The docs' examples run, and their lists are complete."""

import re
import subprocess
import sys

import jax
import pytest

from ocl_jax import cli
from ocl_jax.testing import check_contract
from ocl_jax.training import open_run, run
from tests.support import ROOT, key
from tests.tiny_backbones import write_dinov2


@pytest.mark.slow
def test_the_library_examples_run():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/library.md").read_text(), re.DOTALL)
    assert len(blocks) == 5
    exec("\n".join(blocks), {})


@pytest.mark.slow
def test_the_examples_of_own_parts_run(monkeypatch):
    monkeypatch.setattr("ocl_jax.configuration.registry._entries", {})
    text = (ROOT / "docs/extending.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert len(blocks) == 6
    monkeypatch.syspath_prepend(ROOT / "examples")
    exec("\n".join(blocks), page := {"__name__": __name__})
    both = page["get_config"]("anchored_er")
    assert (both.method.name, both.scenario.name) == ("anchored_er", "rotations")
    del sys.modules["my_method"], sys.modules["my_scenario"]
    for name in ("self_training", "rereading"):
        config = {"method": {"name": name}, "model": {"name": "mlp"}}
        check_contract(config | {"data": {"first_tasks": 2}})


def test_the_prompt_trains_and_is_averaged(monkeypatch, tmp_path):
    monkeypatch.setattr("ocl_jax.configuration.registry._entries", {})
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)
    exec(
        blocks[0] + next(block for block in blocks if "(Adapter)" in block), {"__name__": __name__}
    )
    config = {
        "data": {"first_tasks": 2},
        "model": {"pretrained": str(write_dinov2(tmp_path / "vit", depth=1))},
        "adapter": {"name": "prompt"},
        "method": {"name": "er", "averaging": 0.1, "memory_size": 40},
        "readout": {"name": "moving_means"},
    }
    assert run(config, tmp_path / "run", progress=False)["metrics"]["moving_means_acc"] > 80
    finished = open_run(tmp_path / "run")
    start = jax.jit(finished.method.init, static_argnums=1)(key(), (8, 8, 3)).params["backbone"]
    average = finished.state.average
    trained, mean = (x["params"]["backbone"]["adapter"] for x in (average.trained, average.mean))
    assert abs(mean - start["adapter"]).max() > 1e-3
    assert abs(trained - mean).max() > 1e-4


def test_links_between_pages_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)", page.read_text()):
            if target == "fields.md":  # It is generated, and the site's strict build checks these.
                continue
            text = (page.parent / (target or page.name)).read_text().lower()
            headings = (re.sub(r"[^\w -]", "", h) for h in re.findall("^#+ (.*)", text, re.M))
            assert anchor in [h.replace(" ", "-") for h in headings], f"{page.name}: {anchor}"


def test_the_sites_navigation_has_every_page():
    listed = set(re.findall(r"\w+\.md", (ROOT / "mkdocs.yml").read_text()))
    assert listed == {"index.md", "contributing.md", *(p.name for p in ROOT.glob("docs/*.md"))}


def test_the_readmes_example_runs():
    (block,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    exec(block, page := {})
    assert page["loss"].shape == () and page["loss"] > 0


def test_the_sweep_examples_are_accepted(monkeypatch, tmp_path):
    monkeypatch.setattr(cli.process, "prepare", lambda: None)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    script = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs/sweeps.md").read_text(), re.S))
    echoed = script.replace("ocl-jax", "echo")  # The shell expands the braces.
    lines = subprocess.check_output(["bash", "-c", echoed], text=True).splitlines()
    assert len(lines) == 7
    for verb, *words in map(str.split, lines):
        if verb == "sweep":
            assert cli.main([verb, *words, "--dry_run"]) == 0
        else:  # The stored results are those of the real data.
            words = [word for word in words[1:] if not word.startswith(("--digits", "--plots"))]
            assert cli.main([verb, str(ROOT / "results"), *words]) == 0
    assert "label{tab:openacl-table4" in (tmp_path / "table4.tex").read_text()
