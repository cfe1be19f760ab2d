"""The docs' commands work. Those that need no download run, on a shortened stream.

The commands of devices.md, launch.md, own_images.md, results.md and sweeps.md are run beside the
other tests of their subjects.
"""

import re
from pathlib import Path

import pytest

from ocl_jax import cli
from tests.support import ROOT, documented_commands

SHORT = [
    "--config.model.width=4",
    "--config.model.blocks=1",
    "--config.data.first_tasks=2",
    "--config.method.epochs=1",
]
TUTORIAL = documented_commands("docs/own_images.md")


@pytest.mark.slow
def test_the_commands_run_in_the_order_of_reading(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(cli.process, "prepare", lambda: None)
    monkeypatch.setattr("ocl_jax.configuration.registry._entries", {})
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    docs = ("baselines", "extending", "openacl_plus", "robustness", "scenarios")
    pages = ["README.md", *(f"docs/{name}.md" for name in docs)]
    commands = [c for page in pages for c in documented_commands(page) if c not in TUTORIAL]
    assert {verb for verb, *_ in commands} == {"train", "evaluate", "sweep", "report"}
    for verb, *words in commands:
        more = {"train": SHORT, "sweep": ["--dry_run"]}.get(verb, [])
        if verb == "report":  # No run of the recipe was made, so it is shown the others.
            assert cli.main([verb, *words]) == 1
            words = [word for word in words if not word.startswith(("--recipe", "--only"))]
        if verb == "train" and re.search("my_(offline|readout|scenario)|er,class_il", words[0]):
            more = ["--dry_run"]  # Tests of their own train these.
        if verb == "train" and re.search("cifar|small|fast|custom", words[0]):
            more = ["--help"]  # It reads the config and the fields, and downloads nothing.
        assert cli.main([verb, *words, *more]) == 0, words
    assert capsys.readouterr().out.count("Final accuracy") == 4
    assert Path("table.tex").exists() and list(Path("figures").glob("*.pdf"))
