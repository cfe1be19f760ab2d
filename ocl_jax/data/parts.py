"""The names of a data set's parts, and which parts are trained and tested on.

`ROLE_OF_WORD` has the words that name a part, in any case. A bare `train` wins over `train_noisy`,
and `train1` beside `train2` is refused, unless they are shards or tables. Without a training part,
what has no such word is trained on, or else a name with two, such as `trainval`. So is a lone part,
with a warning. Image files are divided by their own names only if every one has such a word.
"""

import functools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence

from ocl_jax.data.source import Origin
from ocl_jax.errors import UserError

TRAIN, EXTRA, MIXED = "train", "extra", "train and test"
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
LONE_PART = "is trained on, since there is no other part"

_FILLER = "sets?|data|dataset|images|imgs|jpegimages|split"
_WORD = re.compile(f"({'|'.join(ROLE_OF_WORD)})(?:{_FILLER}|labels)?")
_RENAME = "rename one, or leave it out with --config.data.ignore=NAME"


@functools.lru_cache(maxsize=4096)
def role_of(name: str) -> str | None:
    """Returns the role that the last telling word in a file's or a folder's path stands for.

    A single name that says both to train and to hold out is `MIXED`.

    >>> role_of("test/valid-00000-of-00001.parquet"), role_of("TrainSet"), role_of("trains")
    ('validation', 'train', None)
    >>> role_of("trainval.csv") == role_of("test_from_train") == MIXED
    True
    """
    for piece in reversed(name.split("/")):
        if roles := [ROLE_OF_WORD[w[1]] for w in map(_WORD.fullmatch, _words(piece)) if w]:
            return MIXED if TRAIN in roles and set(roles) & set(HELD_OUT) else roles[-1]
    return None


def other_words(name: str) -> tuple[str, ...]:
    """Returns the words of a name that say more than a part, or that there are images.

    >>> other_words("test_tube"), other_words("Validation_Images2"), other_words("007")
    (('tube',), (), ('007',))
    """
    words = _words(name) or [name]
    return tuple(w for w in words if not (_WORD.fullmatch(w) or re.fullmatch(_FILLER, w)))


def _words(name: str) -> list[str]:
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return re.findall(r"[a-z]+|[^\W\d_a-z]+", re.sub("train(?=val|test)", "train ", spaced))


def is_divided(names: Iterable[str]) -> bool:
    """Returns whether a training part and a held-out one are both among these names."""
    roles = set(map(role_of, names))
    return TRAIN in roles and not roles.isdisjoint(HELD_OUT)


def training_part(names: Collection[str], remedy: str = _RENAME) -> str:
    """Returns the part to train on: the training part, else an unnamed, an extra or the only one.

    A refusal ends with `remedy`.

    >>> training_part(["eval", "holiday", "train", "train_noisy"]), training_part(["", "test"])
    ('train', '')
    """
    for role in (TRAIN, None, MIXED, EXTRA):
        if (name := _with_role(names, role, remedy)) is not None:
            if mixed := [other for other in names if role_of(other) == MIXED and other != name]:
                raise UserError(f"{mixed[0]} is named both to train and to test on; {remedy}.")
            return name
    if len(names) > 1:
        found = " and ".join(sorted(names))
        raise UserError(f"There are the parts {found}, but no training part; {remedy}.")
    return next(iter(names))


def held_out_parts(
    names: Collection[str], train: str, order: Sequence[str] = HELD_OUT, remedy: str = _RENAME
) -> Iterator[str]:
    """Yields the parts that could be tested on, the best first."""
    others = [name for name in names if name != train]
    return (name for role in order if (name := _with_role(others, role, remedy)) is not None)


def origin(layout: str, names: Collection[str], train: str, test: str | None) -> Origin:
    """Describes a choice among parts."""
    unused = [name or "the rest" for name in sorted(names) if name not in (train, test)]
    is_held_out = role_of(train) in HELD_OUT
    warnings = [f"{train} {LONE_PART}"] if is_held_out else []
    return Origin(layout, train, test or "", unused, warnings)


def shared_folder(names: Collection[str]) -> str:
    """Returns the leading folders of all these paths, which say nothing of their parts.

    >>> shared_folder(["my_test/a/train.npz", "my_test/ab/x.npz"])
    'my_test/'
    """
    first, last = min(names), max(names)
    ends = (end + 1 for end, letter in enumerate(first) if letter == "/")
    return first[: max((end for end in ends if last.startswith(first[:end])), default=0)]


def _with_role(names: Collection[str], role: str | None, remedy: str) -> str | None:
    found = sorted(name for name in names if role_of(name) == role)
    found = [name for name in found if name.lower() in ROLE_OF_WORD] or found
    if len(found) > 1:
        claims = " and ".join(name or "the rest" for name in found[:6])
        raise UserError(f"{claims} claim the same part; {remedy}.")
    return found[0] if found else None
