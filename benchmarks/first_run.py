"""Times the README's first run with nothing cached, in turns with another checkout's.

git worktree add ../release 4c15a14 && python benchmarks/first_run.py ../release
"""

import argparse
import compileall
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
from machine import processor


def timed(checkout: Path) -> float:
    """The seconds of the whole process."""
    compileall.compile_dir(checkout / "ocl_jax", quiet=1)
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "ocl_jax.main", "--config=configs/openacl.py"]
        environment = os.environ | {"OCL_JAX_CACHE": folder, "JAX_COMPILATION_CACHE_DIR": folder}
        started = time.perf_counter()
        subprocess.run(
            [*command, f"--workdir={folder}/run"],
            cwd=checkout,
            env=environment,
            capture_output=True,
            check=True,
        )
        return time.perf_counter() - started


def main() -> None:
    """Prints both medians, and their ratio."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("other", type=Path, help="the checkout to compare with")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    checkouts = Path(__file__).parent.parent, given.other
    ours, other = np.median([list(map(timed, checkouts)) for _ in range(given.rounds)], axis=0)
    print(f"JAX {jax.__version__}, {processor()}")
    print(f"This checkout: {ours:.1f} s. The other: {other:.1f} s. Ratio: {ours / other:.2f}.")


if __name__ == "__main__":
    main()
