"""The `sweep` verb."""

import argparse
import logging
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax

from ocl_jax._text import printable
from ocl_jax.cli import studies
from ocl_jax.cli.parser import Parser
from ocl_jax.errors import UserError, reporting_os_errors
from ocl_jax.experiments import local, recipes
from ocl_jax.experiments.jobs import Job, Planner
from ocl_jax.experiments.layout import lay_out
from ocl_jax.experiments.sweep import Sweep
from ocl_jax.reporting.tables import aligned, terminal
from ocl_jax.training.workdir import locate

_DESCRIPTION = f"""\
Runs a recipe, or a grid of configs, with each seed, and prints its table. Finished runs are
skipped and broken ones continued, so the same command goes on after a stop.
{studies.FIELDS_HELP}
"""


def main(arguments: Sequence[str]) -> None:
    """Runs the sweep that the arguments name."""
    # Planning must leave the accelerators to the runs.
    jax.config.update("jax_platforms", "cpu")
    given, request = studies.parse(_parser(), arguments)
    if given.list:
        print("\n".join(aligned(((k, v.title) for k, v in recipes.recipes().items()), (0, 1))))
        return
    if request is None:
        raise UserError("give a --recipe, which --list names, or one or more --config")
    seeds = studies.seeds(given.seeds, "--seeds")
    if request.tuning and (shared := set(seeds) & set(request.tuning.seeds)):
        raise UserError(f"seed {min(shared)} is in both --seeds and --tune_seeds; use fresh ones")
    if given.jobs < 0:
        raise UserError(f"--jobs must be at least 1, not {given.jobs}")
    workdir = locate(given.workdir)
    planner = Planner(workdir, studies.data_paths(given.data), may_download=not given.dry_run)
    sweep = Sweep(request.study, seeds, request.tuning, planner)
    with reporting_os_errors(workdir):
        if given.dry_run:
            text, refused = sweep.preview()
            print(text, flush=True)
            if refused:
                raise UserError(f"{refused} of the runs would be refused")
            return
        groups, failures = sweep.run(lambda jobs: _execute(jobs, given, workdir))
    grids, sections = request.tables(groups)
    try:
        sections = studies.with_columns(given, sections)
    finally:  # A misspelled column hides neither the table nor the failures.
        print("\n" + terminal([*grids, *map(lay_out, sections)]), flush=True)
        for failure in failures:
            print(printable(f"Failed: {failure}"), file=sys.stderr)
    if failures:
        raise UserError(f"{len(failures)} of the runs failed; the same command tries them again")


def _execute(
    jobs: Sequence[Job], given: argparse.Namespace, workdir: Path
) -> Iterator[local.Outcome]:
    if given.slurm is None:
        return local.run(jobs, local.find_slots(given.jobs))
    from ocl_jax.experiments import slurm  # Not every machine has submitit.

    logging.getLogger("submitit").setLevel(logging.ERROR)  # It repeats sacct's complaints.
    options = dict(option.lstrip("-").partition("=")[::2] for option in given.slurm if option)
    return slurm.run(jobs, slurm.folder_for(workdir), options, given.jobs)


def _parser() -> Parser:
    parser = Parser("sweep", _DESCRIPTION)
    studies.add_options(parser)
    add = parser.add_argument
    add("--list", action="store_true", help="name the recipes")
    add("--seeds", default="0,1,2", metavar="LIST", help="(0,1,2)")
    add("--workdir", default="runs", metavar="DIR", help="holds each run's folder (runs)")
    add("--dry_run", "--dry-run", action="store_true", help="list the runs and the missing data")
    add(
        "--jobs",
        type=int,
        default=0,
        metavar="N",
        help="runs at a time (one a GPU or chip; CPU: 1)",
    )
    add(
        "--slurm",
        action="append",
        nargs="?",
        metavar="OPTION=VALUE",
        help="run as a Slurm array, with this option of sbatch; may be repeated",
    )
    return parser
