"""Each config field is described in its class's docstring, and `--help` shows that."""

import pytest

from ocl_jax import cli
from ocl_jax.configuration.config import complete
from ocl_jax.configuration.descriptions import described
from ocl_jax.methods import METHODS

CONFIGS = [{"method": {"name": name}} for name in METHODS] + [{"model": {"name": "fast"}}]
OWN = '''
from ocl_jax.methods import ER
from ocl_jax.presets import online_config
from ocl_jax.training import register

@register("mine")
class Mine(ER):
    """My method.

    Attributes:
        pull: How hard it
            pulls.
    """
    pull: float = 0.5
    bare: int = 1

@register("undocumented")
class Undocumented(Mine):
    pass

def get_config(words):
    return online_config(words, "")
'''


@pytest.mark.parametrize("config", CONFIGS, ids=str)
def test_every_field_is_described(config):
    texts = {name: text.partition("Choices:")[0] for name, _, text in described(complete(config))}
    assert [name for name, text in texts.items() if len(text.split()) < 4] == []


def help_for(spec, capsys):
    assert cli.main(["train", f"--config={spec}", "--help"]) == 0
    return " ".join(capsys.readouterr().out.split())


def test_help_gives_the_nearest_class_its_say(capsys):
    text = help_for("configs/cil_qud.py:cifar10", capsys)
    assert "--config.method.batch_size=64 The size of each of the two labeled batches" in text
    assert "--config.method.epochs=100 The number of passes" in text
    assert "Choices: knn, largest_logit, random." in text


@pytest.mark.parametrize("name", ["mine", "undocumented"])
def test_help_describes_the_fields_of_a_users_method(name, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("ocl_jax.configuration.registry._entries", {})
    (tmp_path / "mine.py").write_text(OWN)
    text = help_for(f"{tmp_path / 'mine.py'}:{name}", capsys)
    assert text.endswith("--config.method.pull=0.5 How hard it pulls. --config.method.bare=1")
