"""A method keeps its optimiser and its tuned settings, however its config was made."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from ocl_jax.configuration import config as configs
from ocl_jax.configuration import flags
from ocl_jax.configuration.blueprint import build_blueprint
from ocl_jax.configuration.spec import RunSpec
from ocl_jax.errors import UserError
from ocl_jax.methods import ER, METHODS, Single
from ocl_jax.presets import offline_config, online_config
from ocl_jax.training import register, results
from tests.support import ROOT


@pytest.fixture(autouse=True)
def _alone(monkeypatch):
    monkeypatch.setattr("ocl_jax.configuration.registry._entries", {})


def optimizer_of(config):
    config = config.to_dict() if hasattr(config, "to_dict") else config
    return tuple(configs.complete(config)["optimizer"].values())


def second_update(optimizer):
    made, params = optimizer(0.1), {"w": jnp.array([100.0, -3.0])}
    grads = {"w": jnp.array([0.5, 2.0])}
    _, state = made.update(grads, made.init(params), params)
    return made.update(grads, state, params)[0]["w"]


@pytest.mark.parametrize(
    ("name", "spec", "expected"),
    [
        ("er", "online.py:er", ("sgd", 0, 0)),
        ("refresh", "online.py:refresh", ("sgd", 0, 1e-4)),
        ("openacl_plus", "openacl.py:openacl_plus", ("muon", 0, 0)),
        ("cil_qud", "cil_qud.py", ("sgd", 0.9, 5e-4)),
        ("mtat_upper", "offline.py:mtat_upper", ("sgd", 0.9, 5e-4)),
        ("icarl", "offline.py:icarl", ("sgd", 0.9, 2e-3)),
        ("il2m", "offline.py:il2m", ("sgd", 0.9, 1e-4)),
    ],
)
def test_words_a_dictionary_and_a_subclass_get_the_same_optimiser(name, spec, expected):
    register("mine")(type("Mine", (METHODS[name],), {}))
    preset = online_config if spec.startswith(("online", "openacl")) else offline_config
    ways = [{"method": {"name": name}}, {"method": {"name": "mine"}}, preset("mine", "")]
    assert {optimizer_of(way) for way in [flags.load(f"configs/{spec}"), *ways]} == {expected}


@pytest.mark.parametrize("name", METHODS)
def test_a_configs_optimiser_steps_as_the_classs_does(name):
    built = RunSpec.of({"method": {"name": name}}).optimizer
    assert built == METHODS[name].optimizer


@pytest.mark.parametrize(
    "body",
    [
        {"optimizer": optax.lion},
        {"optimizer": optax.lion, "__annotations__": {"optimizer": Callable}},
        {
            "optimizer": dataclasses.field(default_factory=lambda: optax.lion),
            "__annotations__": {"optimizer": Callable},
        },
    ],
)
def test_a_users_class_keeps_the_optimiser_that_it_sets(body):
    register("child")(type("Child", (register("mine")(type("Mine", (ER,), body)),), {}))
    for config in ({"method": {"name": "mine"}}, offline_config("child", "").to_dict()):
        blueprint = build_blueprint(config, to_train=False)
        assert blueprint.spec.stored()["optimizer"]["name"] == "own"
        assert np.array_equal(second_update(blueprint.method.optimizer), second_update(optax.lion))


def test_a_default_without_an_annotation_holds_in_the_class_and_in_its_config():
    class Base(ER):
        optimizer, replay_size = optax.lion, 3

    @register("mine")
    class Mine(Base):
        learning_rate = 0.5

    for made in (
        Mine(num_classes=2, num_tasks=1),
        build_blueprint({"method": {"name": "mine"}}).method,
    ):
        assert (made.learning_rate, made.replay_size) == (0.5, 3)
        assert np.array_equal(second_update(made.optimizer), second_update(optax.lion))
    with pytest.raises(UserError, match="replay_size must be at least 1"):
        Mine(num_classes=2, num_tasks=1, replay_size=0)


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("openacl_plus", {"name": "sgd", "momentum": 0.0, "weight_decay": 0.0}, ("sgd", 0, 0)),
        ("openacl_plus", {"momentum": 0.5}, ("sgd", 0.5, 0)),
        ("openacl_plus", {"weight_decay": 0.1}, ("muon", 0, 0.1)),
        ("cil_qud", {"name": "adam"}, ("adam", 0, 0)),
        ("cil_qud", {"weight_decay": 0.0}, ("sgd", 0.9, 0)),
    ],
)
def test_what_a_config_says_of_its_optimiser_holds(name, given, expected):
    assert optimizer_of({"method": {"name": name}, "optimizer": given}) == expected


@pytest.mark.parametrize(
    ("spec", "digest"),
    [
        ("openacl.py:openacl_plus,cifar100", "bb177dec"),
        ("openacl.py:supervised,openacl_plus", "a02d214a"),
        ("online.py:refresh", "2b9b6249"),
        ("online.py:er,cifar100,class_il", "82751300"),
        ("cil_qud.py:cifar10", "9c662b4a"),
        ("offline.py:il2m", "e98ed168"),
    ],
)
def test_work_folders_keep_the_names_of_the_first_release(spec, digest):
    assert configs.digest(flags.load(f"configs/{spec}").to_dict(), {}) == digest


@pytest.mark.parametrize("words", ["", "cifar100", "cifar100,class_il"])
def test_the_example_starts_from_ers_tuned_settings(words):
    files = (ROOT / "examples/my_method.py", "configs/online.py")
    own, er = (configs.flatten(flags.load(f"{file}:{words}").to_dict()) for file in files)
    assert [name for name in er if own[name] != er[name]] == ["method.name"]
    with pytest.raises(UserError, match="did you mean er_ace"):
        online_config("er", words, tuned_as="erace")


def test_an_offline_method_discloses_its_average():
    method = METHODS["icarl"](num_classes=4, num_tasks=2, averaging=0.1, annealing=1.0)
    assert method.disclosures() == ["a moving average of its network"]


@pytest.mark.parametrize(
    ("changed", "anneals"),
    [
        (lambda phase: [phase], True),
        (lambda phase: [], False),
        (lambda phase: [dataclasses.replace(phase, learning_rates=np.ones_like)], False),
    ],
)
def test_only_a_rate_that_falls_is_disclosed_as_annealed(changed, anneals):
    @register("mine")
    class Mine(Single):
        def phases(self, state, data):
            return changed(*super().phases(state, data))

    blueprint = build_blueprint({"method": {"name": "mine"}}, to_train=False)
    assert ("anneal" in str(results._disclosures(blueprint, None))) == anneals
