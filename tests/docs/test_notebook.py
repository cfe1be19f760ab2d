"""The notebook runs from its second cell to its plots."""

import re

import nbclient
import nbformat
import pytest

from tests.support import ROOT


@pytest.mark.slow
def test_the_notebook_shows_that_replay_forgets_less(tmp_path):
    notebook = nbformat.read(ROOT / "examples/quickstart.ipynb", as_version=4)
    install, *notebook.cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert (ROOT / "examples" / install.source.split()[-1] / "pyproject.toml").exists()
    nbclient.execute(notebook, cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.outputs]
    printed = "".join(output.get("text", "") for output in outputs)
    single, er = map(float, re.findall(r"accuracy ([\d.]+)%", printed))
    assert single < 40 and er > 85
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 2
