"""Kills `train` and `sweep` at random moments, repeats them, and compares with unbroken ones.

python -m benchmarks.training.kills [--kills 50] [--seed 0]

The seed fixes which event each kill waits for, and the delay after it. POSIX only.
"""

import argparse
import collections
import contextlib
import dataclasses
import math
import os
import random
import signal
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tensorboardX.proto.event_pb2 import Event

from benchmarks.training import tiny_runs

OCL_JAX = str(Path(sys.executable).with_name("ocl-jax"))

_POLL_SECONDS = 0.002


@dataclasses.dataclass(frozen=True)
class Ending:
    """A process's exit status, and all that it printed."""

    status: int
    output: str

    @property
    def was_killed(self) -> bool:
        """Whether SIGKILL met it alive."""
        return self.status == -signal.SIGKILL


def kill_at(
    command: Sequence[str],
    seconds: float,
    once: Callable[[], bool] = lambda: True,
    kill: Callable[[int], object] = lambda pid: os.killpg(pid, signal.SIGKILL),
    **options: Any,
) -> Ending:
    """Starts a command in a process group of its own, and kills it unless it ends first.

    Args:
        command: What to start.
        seconds: How long it may go on after `once` first holds. With `math.inf` it is not killed.
        once: Asked every 2 ms, such as whether a file has appeared.
        kill: Takes the process's ID. By default it sends SIGKILL to it and all its children.
        **options: For `subprocess.Popen`, such as `cwd` and `env`.
    """
    with tempfile.TemporaryFile() as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        with subprocess.Popen(command, process_group=0, **streams, **options) as process:
            try:
                while process.poll() is None and not once():
                    time.sleep(_POLL_SECONDS)
                deadline = time.monotonic() + seconds
                while process.poll() is None and time.monotonic() < deadline:
                    time.sleep(_POLL_SECONDS)
            except BaseException:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                raise
            if process.poll() is None:
                kill(process.pid)
        log.seek(0)
        return Ending(process.returncode, log.read().decode(errors="replace"))


def print_tally(heading: str, counted: Iterable[tuple[str, str]]) -> None:
    """Prints a Markdown table of how often each pair of a row and a column occurs."""
    counts = collections.Counter(counted)
    rows, columns = (sorted({pair[side] for pair in counts}) for side in (0, 1))
    table = [[row, *(counts[row, column] for column in columns)] for row in rows]
    totals = ["All", *(sum(counts[row, column] for row in rows) for column in columns)]
    for cells in ([heading, *columns], ["---"] * (len(columns) + 1), *table, totals):
        print(f"| {' | '.join(map(str, cells))} |")


class Moment(NamedTuple):
    """Up to `seconds` after the `nth` new file in a run's folder that fits one of `patterns`."""

    name: str
    patterns: tuple[str, ...]
    seconds: float
    nth: int = 1


_START = Moment("at start-up", (), 4.0, nth=0)
_DECODING = Moment("filling the data cache", ("../../cache/decoded*/*.bin.lock",), 0.01)
_LAUNCH = Moment("launching a run", ("log.txt",), 3.0)
_IDENTITY = Moment("writing run.json", (".*.writing", "run.json"), 0.0)
_MIDDLE = (
    Moment("writing a checkpoint", ("checkpoints/*.unfinished",), 0.08),
    Moment("ending a save", ("checkpoints/*/files.json",), 0.002),
    Moment("learning", ("checkpoints/*/files.json",), 0.4),
)
_PICTURE = Moment("drawing the picture", ("accuracy.png",), 0.0)
_RESULTS = Moment("writing results.json", (".*.partial", "results.json"), 0.0)


def _train_plan(rng: random.Random, decodes: bool) -> list[tuple[Moment, str]]:
    middle = [moment._replace(nth=rng.randint(1, 2)) for moment in rng.choices(_MIDDLE, k=5)]
    middle.insert(rng.randint(1, len(middle)), _START)
    moments = [*[_DECODING] * decodes, _IDENTITY, *middle, rng.choice([_PICTURE, _RESULTS])]
    return [(moment, "all") for moment in moments]


def _sweep_plan(rng: random.Random) -> list[tuple[Moment, str]]:
    """A sweep goes on without a child, and a child without its sweep, so those come sparingly."""
    middle = [moment._replace(nth=rng.randint(1, 3)) for moment in rng.choices(_MIDDLE, k=5)]
    return [
        (_IDENTITY, "all"),
        (middle[0], "child"),
        (_START, "all"),
        (middle[1], "all"),
        (middle[2], "parent"),
        (rng.choice([_PICTURE, _RESULTS]), "all"),
        (_LAUNCH, "parent"),
        (middle[3], "all"),
        (middle[4], "child"),
    ]


def _has_come(moment: Moment, runs: Path) -> Callable[[], bool]:
    def present() -> set[Path]:
        patterns = (os.path.normpath(f"{runs.name}/*/{pattern}") for pattern in moment.patterns)
        found: set[Path] = set()
        with contextlib.suppress(FileNotFoundError):
            found.update(path for pattern in patterns for path in runs.parent.glob(pattern))
        return found

    before, new = present(), set[Path]()

    def has_come() -> bool:
        new.update(present() - before)
        return len(new) >= moment.nth

    return has_come


def _killer(victim: str, hits: list[str]) -> Callable[[int], None]:
    def kill(pid: int) -> None:
        if victim == "all":
            os.killpg(pid, signal.SIGKILL)
        elif victim == "parent":
            os.kill(pid, signal.SIGKILL)
        else:
            children = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True).stdout
            for child in children.split():
                os.kill(int(child), signal.SIGKILL)
        hits.append(victim)

    return kill


def _scalars(run: Path) -> dict[tuple[str, int], float]:
    """What TensorBoard was told last of each curve and step."""
    scalars = {}
    for path in sorted(run.glob("tensorboard/*")):
        content, start = path.read_bytes(), 0
        while start + 12 <= len(content):
            end = start + 12 + struct.unpack_from("<Q", content, start)[0]
            if end + 4 <= len(content):
                event = Event.FromString(content[start + 12 : end])
                scalars |= {(v.tag, event.step): v.simple_value for v in event.summary.value}
            start = end + 4
    return scalars


def _end_result(folder: Path, ending: Ending) -> dict[str, Any]:
    runs = sorted(folder.glob("runs/*"))
    return {
        "table": tiny_runs.table(ending.output) if len(runs) > 1 else None,
        "results": [tiny_runs.results(run) for run in runs],
        "weights": [tiny_runs.weights(run) for run in runs],
        "curves": [_scalars(run) for run in runs],
        "pictures": [path.read_bytes() for path in sorted(folder.glob("runs/**/*.png"))],
    }


def _debris(folder: Path) -> list[Path]:
    """The unfinished files and checkpoints, and those beyond the two that a run keeps."""
    surplus = [old for run in folder.glob("runs/*") for old in tiny_runs.checkpoints(run)[:-2]]
    paths = (Path(top, name) for top, inner, files in os.walk(folder) for name in inner + files)
    endings = (".partial", ".writing", ".unfinished", ".damaged")
    return [*surplus, *(path for path in paths if path.name.endswith(endings))]


def _newest(folder: Path) -> dict[str, int]:
    saved = [path for run in folder.glob("runs/*") for path in tiny_runs.checkpoints(run)]
    return {path.parent.parent.name: int(path.name) for path in saved}


def _faults_in(output: str) -> Iterator[str]:
    yield from (line for line in output.splitlines() if "damaged" in line or "Traceback" in line)


class _Case:
    """A command, whose every chain of kills has a folder and a data cache of its own."""

    def __init__(self, name: str, arguments: Sequence[str], scratch: Path) -> None:
        self._name, self._command, self._scratch = name, [OCL_JAX, *arguments], scratch
        self.kills: list[tuple[str, str]] = []
        self.faults: list[str] = []
        self.chains = self.in_writes = 0
        folder = self._new_folder()
        unbroken = self._start(folder, math.inf)
        if unbroken.status:
            raise SystemExit(unbroken.output)
        self._expected = _end_result(folder, unbroken)

    def chain(self, plan: Iterable[tuple[Moment, str]], rng: random.Random, most: int) -> None:
        """Kills the command at each moment until it has had `most` kills, then lets it finish."""
        folder = self._new_folder()
        self.chains += 1
        for moment, victim in plan:
            if len(self.kills) == most or not self._kill(folder, moment, victim, rng):
                break
        ending = self._start(folder, math.inf)
        if ending.status:
            self.faults.append(f"it failed: {ending.output}")
            return
        result = _end_result(folder, ending)
        self.faults += [f"other {key}" for key in result if result[key] != self._expected[key]]
        self.faults += [f"it left {path.relative_to(folder)}" for path in _debris(folder)]
        for log in folder.glob("runs/*/log.txt"):
            self.faults += _faults_in(log.read_text())

    def _kill(self, folder: Path, moment: Moment, victim: str, rng: random.Random) -> bool:
        """Returns whether the command has yet to finish."""
        sent: list[str] = []
        debris, once = set(_debris(folder)), _has_come(moment, folder / "runs")
        delay = rng.uniform(0, moment.seconds)
        ending = self._start(folder, delay, once=once, kill=_killer(victim, sent))
        if ending.was_killed or (sent and "killed by SIGKILL" in ending.output):
            self.kills.append((moment.name, self._name + f", {victim}" * ("sweep" in self._name)))
            # The run of a killed parent is still alive, and writing.
            self.in_writes += victim != "parent" and bool(set(_debris(folder)) - debris)
        elif ending.status:
            self.faults.append(f"it failed: {ending.output}")
        return bool(ending.status)

    def _start(self, folder: Path, seconds: float, **options: Any) -> Ending:
        cache = {"OCL_JAX_CACHE": str(folder / "cache")}
        environment = tiny_runs.quick_compiler(self._scratch / "xla") | cache
        before = _newest(folder)
        ending = kill_at(self._command, seconds, cwd=folder, env=environment, **options)
        self.faults += _faults_in(ending.output)
        after = _newest(folder)
        if any(after.get(run, -1) < number for run, number in before.items()):
            self.faults.append("a checkpoint was lost")
        if before and "compiling" in ending.output and "Continuing from" not in ending.output:
            self.faults.append("the run began again")
        return ending

    def _new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._scratch))


def main() -> None:
    """Prints the kills by moment and command, and exits with 1 after any fault."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    rng, cases = random.Random(given.seed), []
    with tempfile.TemporaryDirectory() as name:
        tiny_runs.write_digits(data := Path(name, "digits.npz"))
        commands = {
            "online": ["train", *tiny_runs.ONLINE, f"--config.data.path={data}"],
            "offline": ["train", *tiny_runs.OFFLINE],
            "sweep": ["sweep", *tiny_runs.SWEEP],
        }
        for index, (kind, arguments) in enumerate(commands.items()):
            share = len(range(index, given.kills, len(commands)))
            cases.append(case := _Case(kind, arguments, Path(name)))
            while len(case.kills) < share:
                plan = _sweep_plan(rng) if kind == "sweep" else _train_plan(rng, kind == "online")
                case.chain(plan, rng, share)
                print(f"{kind}: {len(case.kills)} of {share} kills; faults: {case.faults}")
    print_tally("Killed while", [kill for case in cases for kill in case.kills])
    faults = sum(len(case.faults) for case in cases)
    print(
        f"{sum(case.in_writes for case in cases)} kills broke off a write or a deletion. "
        f"{sum(case.chains for case in cases)} chains of kills, with {faults} faults."
    )
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
