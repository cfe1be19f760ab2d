"""Changes single bits in what runs, sweeps and the cache store, and judges the commands' answers.

python -m benchmarks.training.bit_flips [--flips 500] [--seed 0] [--only TEXT]

Each verb meets the changed bit in files that are otherwise as they were written. After a refusal
the script follows the message's remedy, which must bring the undamaged result back.
"""

import argparse
import contextlib
import dataclasses
import enum
import functools
import hashlib
import http.server
import io
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np

from benchmarks.training import tiny_runs
from benchmarks.training.kills import print_tally
from ocl_jax import cli
from ocl_jax.data import catalog, download, load_dataset
from ocl_jax.training import checkpoints, reopening

_DAMAGE = re.compile(r"damaged|checksum")
# By the house style, a message gives its remedy after a semicolon.
_REMEDY = re.compile(r"; \w")


class Verdict(enum.StrEnum):
    """What a command did about a changed bit."""

    SAME = "same result"
    WARNED = "warned, same result"
    REFUSED = "refused, with a remedy"
    UNCLEAR = "FAULT: no cause or no remedy"
    USELESS = "FAULT: the remedy fails"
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


def flip(path: Path, rng: random.Random, tail: int = 0) -> int:
    """Changes one bit of a file, or of its last `tail` bytes, in place. Returns its number."""
    size = path.stat().st_size
    bit = rng.randrange(8 * (size - tail) if tail else 0, 8 * size)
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


class _Kind(NamedTuple):
    """Files that fit `pattern` get `weight` of every 500 flips, each met by each of `verbs`."""

    name: str
    scene: str
    pattern: str
    weight: int
    verbs: tuple[str, ...] = ("train",)
    tail: int = 0


_ALL = ("evaluate", "report", "train")
_PARTS = {
    "record": "run/_strings.json",
    "metadata": "*/_METADATA",
    "index": "state/**/manifest.ocdbt",
    "arrays": "state/**/d/*",
}
_KINDS = [
    _Kind("run.json", "finished", "runs/*/run.json", 25, _ALL),
    _Kind("run.json", "stopped", "runs/*/run.json", 20),
    _Kind("results.json", "finished", "runs/*/results.json", 40, _ALL),
    _Kind("pictures, curves, evaluations", "finished", "runs/*/*.png", 3, _ALL),
    _Kind("pictures, curves, evaluations", "finished", "runs/*/[qte]*/*", 12, _ALL),
    _Kind("pictures, curves, evaluations", "stopped", "runs/*/tensorboard/*", 5),
    _Kind("checkpoint: files.json", "finished", "NEWEST/files.json", 10, _ALL),
    _Kind("checkpoint: files.json", "stopped", "NEWEST/files.json", 15),
    *(_Kind(f"checkpoint: {k}", "finished", f"NEWEST/{v}", 10, _ALL) for k, v in _PARTS.items()),
    *(_Kind(f"checkpoint: {k}", "stopped", f"NEWEST/{v}", 20) for k, v in _PARTS.items()),
    *(
        _Kind("checkpoint without files.json", "unlisted", f"NEWEST/{v}", 25)
        for v in _PARTS.values()
    ),
    _Kind("older checkpoint", "stopped", "OLDER/**/*", 10),
    _Kind("decoded data", "stopped", "../cache/decoded*/*.bin", 20),
    _Kind("decoded data", "stopped", "../cache/decoded*/*.bin", 20, tail=400),
    _Kind("download", "stopped", "../cache/downloads/*/*", 10),
    _Kind("download", "stopped", "../cache/downloads/*/*", 5, ("train, with no server",)),
    _Kind("compiled program", "stopped", "../xla/jit_looped*", 5, ("train, compiling",)),
    _Kind("sweep: results.json", "sweep", "runs/*/results.json", 46, ("report",)),
    _Kind("sweep: results.json", "sweep", "runs/*/results.json", 4, ("sweep",)),
    _Kind("sweep: other files", "sweep", "runs/*/log.txt", 10, ("sweep", "report")),
    _Kind("sweep: other files", "sweep", "runs/*/run.json", 10, ("sweep", "report")),
    _Kind("sweep: other files", "sweep", "NEWEST/**/*", 10, ("sweep", "report")),
]


class _Scene:
    """The folder `runs` as a command left it, and what each verb makes of it when it is whole."""

    def __init__(self, name: str) -> None:
        self._name, self._copy = name, Path("..", name)
        self._writer = {
            "finished": ["train", *tiny_runs.OFFLINE],
            "sweep": ["sweep", *tiny_runs.SWEEP],
        }.get(name, ["train", *tiny_runs.ONLINE, "--config.data.name=served"])
        self._expected: dict[str, object] = {}
        shutil.rmtree("runs", ignore_errors=True)
        _require(call(*self._writer))
        self._end = _end_result()
        if name == "finished":
            _require(self._call("evaluate")[0])
        elif name != "sweep":
            shutil.rmtree("runs")
            with _stopping_in_the_last_task():
                _require(call(*self._writer), 128 + signal.SIGTERM)
        for listing in Path().glob("runs/*/checkpoints/*/files.json") if name == "unlisted" else ():
            listing.unlink()
        shutil.copytree("runs", self._copy)

    def try_a_flip(self, kind: _Kind, rng: random.Random) -> Verdict:
        """The gravest verdict of the kind's verbs on one changed bit."""
        for verb in set(kind.verbs) - self._expected.keys():
            self._reset()
            answer, self._expected[verb] = self._call(verb)
            _require(answer)
        self._reset()
        path, seed, verdicts = rng.choice(_files(kind.pattern)), rng.random(), []
        for verb in kind.verbs:
            self._reset()
            whole, bit = path.read_bytes(), flip(path, random.Random(seed), kind.tail)
            damaged = path.read_bytes()
            answer, result = self._call(verb)
            verdict = judge(answer, result == self._expected[verb])
            if verdict is Verdict.REFUSED and not self._is_remedied(verb, answer):
                verdict = Verdict.USELESS
            if verdict.is_fault:
                print(f"{verdict}: {verb}, bit {bit} of {path}\n{answer.err}", flush=True)
            if path.exists() and path.read_bytes() == damaged:
                path.write_bytes(whole)
            verdicts.append(verdict)
        return max(verdicts, key=list(Verdict).index)

    def _call(self, verb: str) -> tuple[Answer, object]:
        if verb == "evaluate":
            with _noting_the_weights() as weights:
                answer = call(verb, *Path().glob("runs/*"), "--attacks=none")
            return answer, (answer.out, weights)
        if verb == "report":
            answer = call(verb, "runs", *(self._writer[1:] if self._name == "sweep" else ()))
            return answer, answer.out
        if verb.endswith("compiling"):
            jax.clear_caches()
        with mock.patch.object(_Server, "is_up", not verb.endswith("no server")):
            answer = call(*self._writer, *["--config.checkpoint_seconds=60"] * (verb != "sweep"))
        if self._name in ("finished", "sweep"):
            return answer, answer.out
        return answer, answer.status == 0 and _end_result() == self._end

    def _is_remedied(self, verb: str, answer: Answer) -> bool:
        for path in re.findall(r"(\S+/results.json) is damaged.*; move it away", answer.err):
            Path(path).unlink(missing_ok=True)
        for folder in re.findall(r"in (\S+) is .*; move results.json away", answer.err):
            Path(folder, "results.json").unlink()
        if self._name == "sweep" and verb == "report":
            return True  # Starting a process for each would take minutes; `sweep` tries it.
        is_written = call(*self._writer).status == 0 and self._end.items() <= _end_result().items()
        return is_written and self._call(verb.partition(",")[0])[0].status == 0

    def _reset(self) -> None:
        shutil.rmtree("runs")
        shutil.copytree(self._copy, "runs")
        with contextlib.redirect_stderr(io.StringIO()):
            load_dataset("served")  # A download that was put back makes the decoded data stale.


def _require(answer: Answer, status: int = 0) -> None:
    if answer.status != status:
        raise SystemExit(f"a command failed on undamaged files:\n{answer.err}")


def _end_result() -> dict[str, object]:
    return {r.name: (tiny_runs.results(r), tiny_runs.weights(r)) for r in Path().glob("runs/*")}


def _files(pattern: str) -> list[Path]:
    top, _, rest = pattern.partition("/")
    place = {"NEWEST": -1, "OLDER": -2}.get(top)
    folders = [tiny_runs.checkpoints(run)[place] for run in Path().glob("runs/*") if place]
    paths = [path for folder in folders for path in folder.glob(rest)] or Path().glob(pattern)
    return sorted(path for path in paths if path.is_file())


@contextlib.contextmanager
def _stopping_in_the_last_task() -> Iterator[None]:
    save = checkpoints.Checkpoints.save

    def save_and_signal(self: Any, state: Any, record: Any) -> None:
        save(self, state, record)
        if len(record.matrix) == 2 and record.task_steps == 0:
            signal.raise_signal(signal.SIGTERM)

    with mock.patch.object(checkpoints.Checkpoints, "save", save_and_signal):
        yield


@contextlib.contextmanager
def _noting_the_weights() -> Iterator[list[bytes]]:
    """An accuracy would hardly show one changed bit of the weights that `evaluate` loads."""
    open_run, weights = reopening.with_data, []

    def open_and_note(*arguments: Any) -> Any:
        blueprint, state = open_run(*arguments)
        weights.extend(np.asarray(array).tobytes() for array in jax.tree.leaves(state))
        return blueprint, state

    with mock.patch.object(reopening, "with_data", open_and_note):
        yield weights


class _Server(http.server.SimpleHTTPRequestHandler):
    is_up = True

    def handle(self) -> None:
        if self.is_up:
            super().handle()

    def log_message(self, *_: Any) -> None:
        pass


@contextlib.contextmanager
def _serving_the_digits(folder: Path) -> Iterator[None]:
    """Adds the data set `served`, which is downloaded from this process."""
    tiny_runs.write_digits(file := folder / "digits.npz")
    handler = functools.partial(_Server, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{file.name}"
        source = catalog.Download(url, hashlib.sha256(file.read_bytes()).hexdigest())
        with mock.patch.dict(catalog.CATALOG, served=catalog.Entry(downloads=(source,))):
            download.fetch("served", [source])
            yield
        server.shutdown()


def main() -> None:
    """Prints the verdicts by kind of file, and exits with 1 after any fault."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flips", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="the kinds with this text in their name")
    given = parser.parse_args()
    kinds = [kind for kind in _KINDS if given.only in kind.name]
    tickets = [kind for kind in kinds for _ in range(kind.weight)]
    rng, scene, verdicts = random.Random(given.seed), functools.cache(_Scene), []
    with tempfile.TemporaryDirectory() as name, contextlib.chdir(tempfile.mkdtemp(dir=name)):
        os.environ.update(
            tiny_runs.quick_compiler(Path(name, "xla")), OCL_JAX_CACHE=f"{name}/cache"
        )
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_disable_most_optimizations", True)
        jax.config.update("jax_compilation_cache_dir", f"{name}/xla")
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        with _serving_the_digits(Path(name)):
            for index in range(given.flips):
                kind = tickets[index * len(tickets) // given.flips]
                verdicts.append((kind.name, scene(kind.scene).try_a_flip(kind, rng)))
    print_tally("Changed bit in", verdicts)
    sys.exit(any(verdict.is_fault for _, verdict in verdicts))


if __name__ == "__main__":
    main()
