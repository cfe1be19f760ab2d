"""`python -m ocl_jax.main --config=...`, the same as `ocl-jax train`."""

import sys

from ocl_jax import cli

if __name__ == "__main__":
    sys.exit(cli.main(["train", *sys.argv[1:]]))
