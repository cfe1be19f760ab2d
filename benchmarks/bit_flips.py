"""Changes single bits in stored files, and judges what the commands then do."""

import contextlib
import dataclasses
import enum
import io
import random
import re
import traceback
from pathlib import Path

from ocl_jax import cli

_DAMAGE = re.compile(r"damaged|checksum")
# By the house style, a message gives its remedy after a semicolon.
_REMEDY = re.compile(r"; \w")


class Verdict(enum.StrEnum):
    """What a command did about a changed bit."""

    SAME = "same result"
    WARNED = "warned, same result"
    REFUSED = "refused, with a remedy"
    UNCLEAR = "FAULT: no cause or no remedy"
    DIFFERENT = "FAULT: another result"
    TRACEBACK = "FAULT: traceback"

    @property
    def is_fault(self) -> bool:
        """Whether the product must never do this."""
        return self.startswith("FAULT")


@dataclasses.dataclass(frozen=True)
class Answer:
    """A command's exit status, which is None after a traceback, and its two streams."""

    status: int | None
    out: str
    err: str


def flip(path: Path, rng: random.Random) -> int:
    """Changes one bit of a file in place, and returns its number."""
    bit = rng.randrange(8 * path.stat().st_size)
    with path.open("r+b") as file:
        file.seek(bit // 8)
        (byte,) = file.read(1)
        file.seek(bit // 8)
        file.write(bytes([byte ^ 1 << bit % 8]))
    return bit


def call(*arguments: object) -> Answer:
    """Runs `ocl-jax` in this process."""
    out, err, status = io.StringIO(), io.StringIO(), None
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = cli.main([str(argument) for argument in arguments])
        except Exception:
            traceback.print_exc()
    return Answer(status, out.getvalue(), err.getvalue())


def judge(answer: Answer, is_same: bool) -> Verdict:
    """Classifies an answer, given whether its result equals that of the undamaged files."""
    if answer.status is None or "Traceback (most recent call last)" in answer.err:
        return Verdict.TRACEBACK
    complaints = [line for line in answer.err.splitlines() if _DAMAGE.search(line)]
    if answer.status:
        return Verdict.REFUSED if any(map(_REMEDY.search, complaints)) else Verdict.UNCLEAR
    if not is_same:
        return Verdict.DIFFERENT
    return Verdict.WARNED if complaints else Verdict.SAME
