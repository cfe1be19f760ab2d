"""The processor time of a whole `ocl-jax update` of a new model, whose features are cached.

python -m benchmarks.learner.cached_update 101_ObjectCategories [--backbone NAME]
"""

import argparse
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.learner.banks import caltech_bank, flat, table
from ocl_jax.learner.updating.update import DEFAULT_BACKBONE

CLASSES, IMAGES, LABELS = 20, 25, 10


def seconds(labeled: list[Path], pile: list[Path], backbone: str) -> float:
    """The user and system time of one update, with its start."""
    with tempfile.TemporaryDirectory() as name:
        command = [Path(sys.executable).with_name("ocl-jax"), "update", Path(name, "model")]
        command += ["--labeled", table(Path(name, "labels.csv"), labeled), "--backbone", backbone]
        command += [f"--unlabeled={path}" for path in pile]
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def main() -> None:
    """Times an update with every image labeled, and one with a pile."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset", type=Path, help="Caltech-101")
    parser.add_argument("--backbone", default=DEFAULT_BACKBONE)
    given = parser.parse_args()
    files = caltech_bank(given.dataset, "tuning")["train"]
    names = sorted(files, key=lambda name: -len(files[name]))[:CLASSES]
    labeled, rest = (flat(files, names, part) for part in (slice(LABELS), slice(LABELS, IMAGES)))
    seconds(labeled, rest, given.backbone)  # Fills the cache.
    for named, pile in ((labeled + rest, []), (labeled, rest)):
        time = seconds(named, pile, given.backbone)
        print(f"| {len(named)} labeled, {len(pile)} unlabeled | {time:.1f} core-seconds |")


if __name__ == "__main__":
    main()
