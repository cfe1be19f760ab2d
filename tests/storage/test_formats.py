"""Stored JSON: what counts as damage, and what does not."""

import json
from pathlib import Path

import pytest

from ocl_jax import _formats
from ocl_jax.errors import DamagedError, UserError

CONTENT = {"format_version": 1, "acc": 79.2, "rows": [[50.0, None]], "names": {"é": "a\udcff"}}


@pytest.fixture
def path(tmp_path):
    _formats.write_json(tmp_path / "stored.json", CONTENT)
    return tmp_path / "stored.json"


def test_a_changed_bit_is_damage_unless_it_changes_no_value(path, monkeypatch):
    sound, content = path.read_bytes(), _formats.read_json(path, 1)
    assert content == CONTENT | {"checksum": content["checksum"]}
    harmless = 0
    for bit in range(8 * len(sound)):
        changed = bytearray(sound)
        changed[bit // 8] ^= 1 << bit % 8
        monkeypatch.setattr(Path, "read_bytes", lambda _, changed=changed: changed)
        try:
            assert _formats.read_json(path, 1) == content
            harmless += 1
        except DamagedError:
            pass
    assert harmless == 5  # The case of the letters in \u00e9 and \udcff.


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_that_was_saved_again_by_another_program_opens(path, encoding):
    content = _formats.read_json(path, 1)
    text = json.dumps(content, indent="\t", sort_keys=True).replace("50.0", "50")
    path.write_text(text.replace("\\u00e9", "é"), encoding, newline="\r\n")
    assert _formats.read_json(path, 1) == content


def test_a_file_without_a_checksum_opens(path):
    path.write_text(json.dumps(CONTENT))
    assert _formats.read_json(path, 1) == CONTENT


def test_what_was_read_can_be_changed_and_written(path):
    _formats.write_json(path, _formats.read_json(path, 1) | {"acc": 1})
    assert _formats.read_json(path, 1)["acc"] == 1


def test_a_later_release_is_not_taken_for_damage(path):
    _formats.write_json(path, CONTENT | {"format_version": 2})
    with pytest.raises(UserError, match="upgrade") as caught:
        _formats.read_json(path, 1)
    assert not isinstance(caught.value, DamagedError)
