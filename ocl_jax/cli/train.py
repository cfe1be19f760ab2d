"""The `train` verb."""

import shlex
from collections.abc import Sequence

from absl import flags as absl_flags

from ocl_jax.cli import debugging, hosts, process
from ocl_jax.configuration import flags
from ocl_jax.configuration.config import Config, complete
from ocl_jax.configuration.descriptions import as_help
from ocl_jax.configuration.spec import RunSpec
from ocl_jax.configuration.words import split
from ocl_jax.errors import UserError
from ocl_jax.methods.offline.base import OfflineMethod
from ocl_jax.reporting.summary import closing_table
from ocl_jax.training import run
from ocl_jax.training import workdir as workdirs
from ocl_jax.training.preview import preview

_USAGE = """\
usage: ocl-jax train --config=FILE[:WORDS] [--config.FIELD=VALUE ...] [--workdir=DIR]
       ocl-jax train --workdir=DIR

Runs a config, or continues its run; a run's folder alone continues that run.
`python -m ocl_jax.main` is the same command.

  --config=FILE[:WORDS]  openacl.py, online.py, cil_qud.py, rcil_qud.py, offline.py or frozen.py in
                         configs/, then words for a data set, a setting, a method or a variant, as
                         in configs/openacl.py:cifar100,class_il or configs/offline.py:icarl,cifar10
  --config.FIELD=VALUE   changes a field, such as --config.seed=1 or --config.data.path=DIR
  --workdir=DIR          the run's folder (default: one under runs/, named after the config)
  --coordinator=HOST:PORT --num_processes=N --process_id=I
                         trains over N hosts, with one process on each; HOST is that of process 0
  --distributed          the same on a TPU pod, where JAX finds those three itself
  --dry_run              loads the data and shows the tasks and the work, but trains nothing
  --debug                compiles nothing and stops at the first NaN, to debug code of your own
  --help                 shows this; with --config, also each field, its value and its meaning
"""


def main(arguments: Sequence[str]) -> None:
    """Runs the config that the arguments name, and prints its table."""
    values = absl_flags.FlagValues()
    workdir = absl_flags.DEFINE_string("workdir", None, "The run's folder.", flag_values=values)
    debug = absl_flags.DEFINE_bool("debug", False, "Run eagerly.", flag_values=values)
    dry_run = absl_flags.DEFINE_bool("dry_run", False, "Only show.", flag_values=values)
    hosts.define_flags(values)
    arguments = ["--dry_run" if argument == "--dry-run" else argument for argument in arguments]
    options = [argument for argument in arguments if argument not in ("-h", "--help")]
    if len(options) < len(arguments):
        print(_USAGE)
        if options:
            print(as_help(complete(_config(options, values))))  # In the order of their classes.
        return
    spec = RunSpec.of_complete(_config(options, values))
    if spec.preset == "digits":
        process.compile_quickly()
    if dry_run.value:
        with debugging.guarded(spec, debug.value):
            print(preview(spec, workdir.value))
        return
    with hosts.joined(values) as process_id, debugging.guarded(spec, debug.value):
        results = run(spec, workdir.value)
    if process_id:
        return
    print(f"\n{closing_table(results)}")
    if spec.preset == "digits" and (typed := _full_run(options, spec)):
        print("\nFor the full benchmark, run:")
        print(f"  python -m ocl_jax.main {shlex.quote(f'--config={typed}')}")


def _config(arguments: Sequence[str], values: absl_flags.FlagValues) -> Config:
    """The config of `--config` or, without that, of the run in `--workdir`."""
    files, folders = (flags.take(arguments, option)[0] for option in ("--config", "--workdir"))
    stored = None if files or not folders else workdirs.stored_config(workdirs.locate(folders[-1]))
    return flags.parse(arguments, values, stored)


def _full_run(arguments: Sequence[str], spec: RunSpec) -> str:
    """The config as typed, with the paper's data for the digits; empty if its file has no such."""
    data = "cifar10" if issubclass(spec.method_class, OfflineMethod) else "cifar100"
    try:
        file, _, words = flags.take_config(arguments)[0].partition(":")
        typed = f"{file}:{','.join([*(word for word in split(words) if word != 'digits'), data])}"
        return typed if flags.load(typed).get("data", {}).get("name") == data else ""
    except UserError:
        return ""
