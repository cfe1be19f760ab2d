"""The names of a data set's parts, and which parts are trained and tested on."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence

from ocl_jax.data.origin import Origin
from ocl_jax.errors import UserError

TRAIN, EXTRA = "train", "extra"
# The Hugging Face Hub's keywords, and a few that other collections use.
ROLE_OF_WORD = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("eval", "evaluation"), "evaluation"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    "dev": "dev",
    **dict.fromkeys(("holdout", "heldout"), "holdout"),
    **dict.fromkeys(("extra", "unlabeled", "unlabelled"), EXTRA),
}
# Never trained on beside another part. The first of these that has labels is the test part.
HELD_OUT = ("test", "evaluation", "validation", "dev", "holdout")

_WORD = re.compile(f"({'|'.join(ROLE_OF_WORD)})(?:set|data|images|imgs|labels)?")


def role_of(name: str) -> str | None:
    """Returns the role that the last telling word in a file's or a folder's name stands for.

    >>> role_of("data/valid-00000-of-00001.parquet"), role_of("TrainSet"), role_of("trains")
    ('validation', 'train', None)
    """
    words = reversed(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()))
    return next((ROLE_OF_WORD[word[1]] for word in map(_WORD.fullmatch, words) if word), None)


def is_divided(names: Iterable[str]) -> bool:
    """Returns whether a training part and a held-out one are both among these names."""
    roles = set(map(role_of, names))
    return TRAIN in roles and not roles.isdisjoint(HELD_OUT)


def training_part(names: Collection[str]) -> str:
    """Returns the part to train on: the training part, else an unnamed, an extra or the only one.

    >>> training_part(["eval", "holiday", "train", "train_noisy"]), training_part(["", "test"])
    ('train', '')
    """
    for role in (TRAIN, None, EXTRA):
        if (name := _with_role(names, role)) is not None:
            return name
    if len(names) > 1:
        raise UserError(
            f"There are the parts {' and '.join(sorted(names))}, but no training part; give the "
            "path of the one to learn from."
        )
    return next(iter(names))


def held_out_parts(
    names: Collection[str], train: str, order: Sequence[str] = HELD_OUT
) -> Iterator[str]:
    """Yields the parts that could be tested on, the best first."""
    others = [name for name in names if name != train]
    return (name for role in order if (name := _with_role(others, role)) is not None)


def origin(layout: str, names: Collection[str], train: str, test: str | None) -> Origin:
    """Describes a choice among parts."""
    unused = [name or "the rest" for name in sorted(names) if name not in (train, test)]
    is_held_out = role_of(train) in HELD_OUT
    warnings = [f"{train} is trained on, since there is no other part"] if is_held_out else []
    return Origin(layout, train, test or "", unused, warnings)


def shared_folder(names: Collection[str]) -> str:
    """Returns the leading folders of all these paths, which say nothing of their parts.

    >>> shared_folder(["my_test/a/train.npz", "my_test/ab/x.npz"])
    'my_test/'
    """
    first, last = min(names), max(names)
    ends = (end + 1 for end, letter in enumerate(first) if letter == "/")
    return first[: max((end for end in ends if last.startswith(first[:end])), default=0)]


def _with_role(names: Collection[str], role: str | None) -> str | None:
    found = sorted(name for name in names if role_of(name) == role)
    found = [name for name in found if name.lower() in ROLE_OF_WORD] or found
    if len(found) > 1:
        raise UserError(
            f"{found[0]} and {found[1]} claim the same part; keep one, or give the path of one."
        )
    return found[0] if found else None
