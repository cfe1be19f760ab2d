"""What both protocols' configs do with their words."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict, FieldReference

from ocl_jax._options import suggestion
from ocl_jax.configuration.config import LIST_FIELDS, complete, flatten, with_parts
from ocl_jax.data.catalog import CATALOG
from ocl_jax.errors import UserError

Fields = Mapping[str, Any]


class UnknownWord(UserError):
    """A config does not take a word. Whoever loaded it may know of one that does."""

    def __init__(self, word: str, hint: str) -> None:
        super().__init__(f"this config has no word {word!r}{hint}")
        self.word = word


def choose(words: str, options: Sequence[str]) -> str:
    """Returns the one of `options` that is among the comma-separated `words`, or else the first.

    Raises `UserError` if several are.
    """
    found = [option for option in options if option in split(words)]
    if len(found) > 1:
        raise UserError(f"the config words {' and '.join(found)} exclude each other")
    return found[0] if found else options[0]


def split(words: str) -> list[str]:
    """Returns the distinct words of a comma-separated list, in order."""
    return list(dict.fromkeys(word.strip() for word in words.split(",") if word.strip()))


def known_words(data_sets: Iterable[str], others: Iterable[str]) -> list[str]:
    """The words that a config takes. An entry of `others` may join several by commas."""
    return list(dict.fromkeys([*data_sets, *split(",".join(others))]))


def choose_data(words: str, data_sets: Iterable[str], others: Iterable[str]) -> str:
    """The data set that the words name. Refuses a word that is neither one nor among `others`."""
    data_sets = [*data_sets, *(word for word in split(words) if word.startswith("tfds:"))]
    known = known_words(data_sets, others)
    for word in split(words):
        if word not in known:
            if word in CATALOG:
                raise UserError(
                    f"this config has no word {word!r}; use the word custom with "
                    f"--config.data.name={word}"
                )
            raise UnknownWord(word, suggestion(word, known) or f"; it knows {', '.join(known)}")
    return choose(words, data_sets)


def applying(variants: Mapping[str, Fields], words: set[str]) -> dict[str, Any]:
    """The fields of the variants whose words are all among `words`. Later variants win."""
    for key, fields in variants.items():
        if not isinstance(fields, Mapping):
            raise UserError(
                f"variants maps each word to its fields; for a field that always applies, write "
                f"{ {'': {key: fields}} }"
            )
    fitting = (fields for key, fields in variants.items() if words.issuperset(split(key)))
    return {name: value for fields in fitting for name, value in fields.items()}


def assemble(
    method: str,
    data: str,
    setting: str,
    protocol: Fields,
    words: str,
    variants: Mapping[str, Fields],
) -> ConfigDict:
    """Makes a config of a method's defaults, then the protocol's fields, then the variants'."""
    chosen = applying(variants, {data, setting, *split(words)})
    given = {"setting": setting, "data": {"name": data}, "method": {"name": method}}
    named = with_parts(given, {**protocol, **chosen})
    defaults = complete(named)
    # A protocol's fields are for the usual parts, whatever another part calls its own.
    skipped = tuple(f"{group}." for group in named.keys() - given.keys())
    known = [name for name in flatten(defaults) if not name.startswith(skipped)]
    for name in chosen.keys() - flatten(defaults).keys():
        raise UserError(f"there is no option {name}{suggestion(name, flatten(defaults))}")
    for name in LIST_FIELDS:
        defaults["data"][name] = FieldReference(defaults["data"][name], field_type=object)
    config = ConfigDict(defaults).lock()
    config.update_from_flattened_dict({k: v for k, v in protocol.items() if k in known} | chosen)
    return config
