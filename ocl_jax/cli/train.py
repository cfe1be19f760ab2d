"""The `train` verb."""

import shlex
from collections.abc import Sequence

from absl import flags as absl_flags

from ocl_jax.cli import debugging, hosts, process
from ocl_jax.configuration import flags
from ocl_jax.configuration.config import Config, complete, method_class
from ocl_jax.configuration.descriptions import as_help
from ocl_jax.configuration.words import split
from ocl_jax.errors import UserError
from ocl_jax.methods.offline.base import OfflineMethod
from ocl_jax.reporting.summary import closing_table
from ocl_jax.training import run
from ocl_jax.training.preview import preview

_USAGE = """\
usage: ocl-jax train --config=FILE[:WORDS] [--config.FIELD=VALUE ...] [--workdir=DIR]

Runs a config, or continues its run. `python -m ocl_jax.main` is the same command.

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
            print(as_help(complete(flags.parse(options, values))))
        return
    config = flags.parse(options, values)
    if config["preset"] == "digits":
        process.compile_quickly()
    if dry_run.value:
        with debugging.guarded(config, debug.value):
            print(preview(config, workdir.value))
        return
    with hosts.joined(values) as process_id, debugging.guarded(config, debug.value):
        results = run(config, workdir.value)
    if process_id:
        return
    print(f"\n{closing_table(results)}")
    if results["config"]["preset"] == "digits" and (spec := _full_run(options, config)):
        print("\nFor the full benchmark, run:")
        print(f"  python -m ocl_jax.main {shlex.quote(f'--config={spec}')}")


def _full_run(arguments: Sequence[str], config: Config) -> str:
    """The config as typed, with the paper's data for the digits; empty if its file has no such."""
    file, _, words = flags.take_config(arguments)[0].partition(":")
    offline = issubclass(method_class(config["method"]["name"]), OfflineMethod)
    data = "cifar10" if offline else "cifar100"
    spec = f"{file}:{','.join([*(word for word in split(words) if word != 'digits'), data])}"
    try:
        return spec if complete(flags.load(spec))["data"]["name"] == data else ""
    except UserError:
        return ""
