"""The `train` verb."""

from collections.abc import Sequence

from absl import flags as absl_flags

from ocl_jax.cli import flags
from ocl_jax.training import run
from ocl_jax.training.config import flatten
from ocl_jax.training.summary import closing_table

_USAGE = """\
usage: ocl-jax train --config=FILE[:WORDS] [--config.FIELD=VALUE ...] [--workdir=DIR]

Runs a config, or continues its run. `python -m ocl_jax.main` is the same command.

  --config=FILE[:WORDS]  configs/openacl.py or configs/online.py, then any of a data set, a
                         setting, a method and variants: configs/openacl.py:cifar100,class_il
  --config.FIELD=VALUE   changes a field, such as --config.seed=1 or --config.data.path=DIR
  --workdir=DIR          the run's folder (default: one under runs/, named after the config)
  --help                 shows this; with --config, also every field and its value
"""


def main(arguments: Sequence[str]) -> None:
    """Runs the config that the arguments name, and prints its table."""
    values = absl_flags.FlagValues()
    workdir = absl_flags.DEFINE_string("workdir", None, "The run's folder.", flag_values=values)
    options = [argument for argument in arguments if argument not in ("-h", "--help")]
    if len(options) < len(arguments):
        print(_USAGE)
        for name, value in flatten(flags.parse(options, values) if options else {}).items():
            print(f"  --config.{name}={value}")
        return
    config = flags.parse(options, values)
    results = run(config, workdir.value)
    print(f"\n{closing_table(results)}")
    if results["config"]["preset"] == "digits":
        method = results["config"]["method"]["name"]
        spec = "openacl.py:cifar100" if method == "openacl" else f"online.py:{method},cifar100"
        print("\nThe digits are a demonstration. For the paper's benchmark, run:")
        print(f"  python -m ocl_jax.main --config=configs/{spec}")
