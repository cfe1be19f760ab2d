"""Sends every scalar of a run to MLflow: pip install mlflow, then python log_to_mlflow.py."""

import mlflow

from ocl_jax.presets import online_config
from ocl_jax.training import run


def logged(config):
    with mlflow.start_run():
        mlflow.log_params(config["method"])
        return run(config, callback=lambda step, scalars: mlflow.log_metrics(scalars, step))


if __name__ == "__main__":
    logged(online_config("er", "digits"))
