"""How the options for reading data, and a pool's path, reach a run."""

import numpy as np
import pytest

from ocl_jax.configuration.blueprint import build_blueprint
from ocl_jax.configuration.spec import RunSpec
from ocl_jax.errors import UserError
from ocl_jax.presets import online_config
from ocl_jax.training import workdir
from tests.data.miniatures import noise, put, write_images


def test_a_stored_run_whose_data_is_refused_goes_on_with_the_option(data, tmp_path):
    write_images(data, [f"{name}/{number}.png" for name in "ab" for number in range(6)])
    config, folder = (
        RunSpec.of(online_config("er", "custom,class_il")).with_data(path=str(data)),
        tmp_path / "run",
    )
    before = build_blueprint(config)
    with workdir.claim(folder, before):
        put(data / "blurry.txt", "a/0.png")
    with pytest.raises(UserError, match=r"--config\.data\.ignore=blurry\.txt"):
        build_blueprint(config)
    after = build_blueprint(config.with_data(ignore="blurry.txt"))
    with workdir.claim(folder, after):
        assert build_blueprint(workdir.stored_config(folder)).name == before.name
    other = build_blueprint(config.with_data(ignore="blurry.txt,a/1.png"))
    with pytest.raises(UserError, match="labels have changed"), workdir.claim(folder, other):
        pass


def test_a_pool_that_is_not_the_named_set_is_custom(data):
    np.savez(data / "pool.npz", x=noise(30, side=8), y=np.arange(30) % 7)
    pool = {"external_name": "cifar100", "external_path": str(data / "pool.npz")}
    built = build_blueprint(
        RunSpec.of(online_config("openacl", "digits")).with_data(unlabeled="external", **pool)
    )
    assert (built.spec.stored()["data"]["external_name"], len(built.scenario.unlabeled)) == (
        "custom",
        30,
    )
