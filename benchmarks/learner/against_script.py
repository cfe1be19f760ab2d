"""Times `update` and `predict` beside `peer_script.py`, as processes and in turns.

    python -m benchmarks.learner.against_script CLASS_FOLDERS --python PYTHON_WITH_TRANSFORMERS

Of each of the first 10 classes with 50 JPEG files, 40 are learned and 10 predicted. Each command of
ours starts with nothing cached, unless its row says so. Have the backbone downloaded already.
"""

import argparse
import csv
import shutil
import sys
import tempfile
from pathlib import Path

import jax

from benchmarks import processes
from benchmarks.machine import processor

_CLASSES, _LEARNED, _IMAGES = 10, 40, 50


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


def main() -> None:
    """Prints a row for each piece of work."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photographs", type=Path, help="class folders, such as Caltech-101's")
    parser.add_argument("--python", default=sys.executable, help="the script's interpreter")
    parser.add_argument("--rounds", type=int, default=3, help="of predicting one image")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, script = Path(name), Path(__file__).with_name("peer_script.py")
        copy_photographs(given.photographs, folder)

        def ours(verb: str, *arguments: object, cache: Path | None = None) -> tuple[float, str]:
            command = [*processes.OCL_JAX, verb, folder / "model", *arguments]
            return processes.timed(command, cache or Path(tempfile.mkdtemp(dir=folder)))

        def theirs(verb: str, place: Path) -> tuple[float, str]:
            command = [given.python, script, verb, folder / "model.npz", place]
            return processes.timed(command, folder)

        train, test, cache = folder / "train", folder / "test", folder / "cache"
        updates = ours("update", "--labeled", train, cache=cache), theirs("update", train)
        predictions = ours("predict", test), theirs("predict", test)
        singles = [
            (ours("predict", x)[0], ours("predict", x, cache=cache)[0], theirs("predict", x)[0])
            for x in sorted(test.rglob("*.jpg"))[: given.rounds]
        ]
    print(f"JAX {jax.__version__}, {processor()}\n\n{processes.HEADER}")
    print(processes.row("`update`", *([seconds] for seconds, _ in updates)))
    print(processes.row("`predict`", *([seconds] for seconds, _ in predictions)))
    print(
        processes.row("Both", *([a[0] + b[0]] for a, b in zip(updates, predictions, strict=True)))
    )
    cold, warm, peer = zip(*singles, strict=True)
    print(processes.row("`predict` on one image", cold, peer))
    print(processes.row("The same, with the update's compile cache", warm, peer))
    print("\nRight: ours {}, the script's {}.".format(*(accuracy(text) for _, text in predictions)))


if __name__ == "__main__":
    main()
