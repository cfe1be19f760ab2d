#!/usr/bin/env bash
# Sets up an environment on a machine with an NVIDIA GPU, and runs or continues one config there.
set -euo pipefail

usage() {
  cat <<'USAGE'
usage: launch/gpu.sh [--dry-run] [--cuda=12|13] --config=FILE[:WORDS] [training options]

Installs this checkout into .venv-cudaNN the first time, then passes the other options on to
`python -m ocl_jax.main`. The run fails, in place of falling back to the CPU, if JAX finds no GPU.
USAGE
}

cuda=12
dry_run=false
training=()
for argument in "$@"; do
  case $argument in
    --dry-run) dry_run=true ;;
    --cuda=*) cuda=${argument#--cuda=} ;;
    -h | --help) usage && exit ;;
    *) training+=("$argument") ;;
  esac
done
if [[ ${#training[@]} -eq 0 || ! $cuda =~ ^1[23]$ ]]; then
  usage >&2
  exit 1
fi

run() {
  if $dry_run; then
    printf '%q ' "$@" && echo
  else
    "$@"
  fi
}

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv-cuda$cuda
if [[ ! -x $venv/bin/ocl-jax ]]; then
  run "${PYTHON:-python3}" -m venv "$venv"
  run "$venv/bin/pip" install --editable "${root}[cuda$cuda]"
fi
# `exec`, so that a scheduler's SIGTERM reaches the run and it saves a checkpoint.
run exec env JAX_PLATFORMS=cuda "$venv/bin/python" -m ocl_jax.main "${training[@]}"
