"""Times `update` and `predict` beside `peer_script.py`, as processes and in turns.

    python -m benchmarks.learner.against_script CLASS_FOLDERS --python PYTHON_WITH_TRANSFORMERS

Of each of the first 10 classes with 50 JPEG files, 40 are learned and 10 predicted. Each command of
ours starts with nothing cached. Have the backbone downloaded already.
"""

import argparse
import collections
import csv
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import processes
from benchmarks.machine import processor

_CLASSES, _LEARNED, _IMAGES = 10, 40, 50
_PEER, _ONE = "the script", "`predict` on one image"
_PRINT_VERSION = "import importlib.metadata as m; print(m.version('jax'))"


def copy_photographs(source: Path, target: Path) -> None:
    """Fills the class folders of `target / "train"` and `target / "test"`."""
    classes = (sorted(folder.glob("*.jpg"))[:_IMAGES] for folder in sorted(source.iterdir()))
    for paths in [paths for paths in classes if len(paths) == _IMAGES][:_CLASSES]:
        for number, path in enumerate(paths):
            folder = target / ("train" if number < _LEARNED else "test") / path.parent.name
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, folder)


def accuracy(predictions: str) -> str:
    """Says how many rows of a CSV text have their file's folder as their label."""
    rows = list(csv.DictReader(predictions.splitlines()))
    return f"{sum(Path(r['path']).parent.name == r['label'] for r in rows)} of {len(rows)}"


def command(python: str, folder: Path, verb: str, place: Path) -> list[object]:
    """Returns our command for the model in `folder`."""
    option = ["--labeled"] if verb == "update" else []
    return [python, *processes.OCL_JAX, verb, folder / "model", *option, place]


def main() -> None:
    """Prints a table for each of our interpreters."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photographs", type=Path, help="class folders, such as Caltech-101's")
    parser.add_argument("--python", default=sys.executable, help="the script's interpreter")
    parser.add_argument("--ours", nargs="+", default=[sys.executable], help="ours, one or more")
    parser.add_argument("--rounds", type=int, default=3, help="of predicting one image")
    given = parser.parse_args()
    times: dict[tuple[str, str], list[float]] = collections.defaultdict(list)
    with tempfile.TemporaryDirectory() as name:
        root, script, outputs = Path(name), Path(__file__).with_name("peer_script.py"), {}
        copy_photographs(given.photographs, root)
        work = [("`update`", "update", root / "train"), ("`predict`", "predict", root / "test")]
        singles = sorted((root / "test").rglob("*.jpg"))[: given.rounds]
        for title, verb, place in [*work, *((_ONE, "predict", path) for path in singles)]:
            commands = {
                python: command(python, root / str(number), verb, place)
                for number, python in enumerate(given.ours)
            } | {_PEER: [given.python, script, verb, root / "model.npz", place]}
            for side, arguments in commands.items():
                empty = Path(tempfile.mkdtemp(dir=root))
                seconds, outputs[side, title] = processes.timed(arguments, empty)
                times[side, title].append(seconds)
    for side in commands:
        times[side, "Both"] = [times[side, "`update`"][0] + times[side, "`predict`"][0]]
    for python in given.ours:
        version = subprocess.check_output([python, "-c", _PRINT_VERSION], text=True).strip()
        print(f"JAX {version}, {processor()}\n\n{processes.HEADER}")
        for title in ("`update`", "`predict`", "Both", _ONE):
            print(processes.row(title, times[python, title], times[_PEER, title]))
        ours, theirs = (accuracy(outputs[side, "`predict`"]) for side in (python, _PEER))
        print(f"\nRight: ours {ours}, the script's {theirs}.\n")


if __name__ == "__main__":
    main()
