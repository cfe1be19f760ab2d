"""Config words, overrides and their errors."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl import flags as absl_flags

from ocl_jax import cli
from ocl_jax.configuration import config as configs
from ocl_jax.configuration import flags
from ocl_jax.configuration.blueprint import build_blueprint
from ocl_jax.configuration.config import complete
from ocl_jax.errors import UserError
from ocl_jax.methods.optimizers import Optimizer

OPENACL = "--config=configs/openacl.py"


def fields(*arguments):
    return configs.flatten(flags.parse(arguments, absl_flags.FlagValues()))


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("cifar100", {"method.num_proxies": 100, "method.replay_size": 10, "method.epochs": 1}),
        ("class_il, cifar100", {"method.replay_size": 30, "method.updates_per_batch": 3}),
        ("cifar100,growing", {"method.num_proxies": 50, "method.proxy_growth": 50}),
        ("growing,tiny_imagenet", {"method.num_proxies": 100, "method.proxy_growth": 100}),
        ("stanford_cars", {"model.width": 64, "model.large_stem": True, "method.epochs": 10}),
        ("cifar10,literal", {"method.contrast_weight": 1.0, "method.temperature": 0.07}),
        ("no_adaptation", {"method.allocate": False, "method.kmeans": False}),
        ("no_kmeans", {"method.allocate": True, "method.kmeans": False}),
        ("no_allocation", {"method.allocate": False, "method.kmeans": True}),
        ("supervised", {"data.unlabeled": "none"}),
        ("unknown_only", {"data.unlabeled": "unknown"}),
        ("tfds:mnist:3.0.1", {"data.name": "tfds:mnist:3.0.1", "model.width": 20}),
    ],
)
def test_words_set_their_fields(words, expected):
    assert fields(f"{OPENACL}:{words}").items() >= expected.items()


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("cil_qud.py:cifar10", {"model.width": 64, "method.epochs": 100, "method.batch_size": 64}),
        ("cil_qud.py:cifar10", {"data.external_name": "cifar100", "method.queried_per_class": 500}),
        ("cil_qud.py:imagenet32,cifar10", {"method.queried_per_class": 5000}),
        ("cil_qud.py:cifar100,tasks20", {"method.epochs": 40, "data.num_tasks": 20}),
        (
            "cil_qud.py:cifar100,resnet32",
            {"model.blocks": (5, 5, 5), "method.memory_per_class": 10},
        ),
        ("cil_qud.py:authors,cifar100", {"method.epochs": 100, "model.preactivation": True}),
        ("cil_qud.py:fast,random_pick", {"data.name": "cifar10", "method.query": "random"}),
        ("cil_qud.py:ft,svp,cem", {"method.regularizer": "ft", "method.readout": "cem"}),
        ("rcil_qud.py:cifar10", {"method.epochs": 80, "method.consistency_weight": 0.2}),
        ("rcil_qud.py:cifar10,rkd", {"method.consistency_weight": 0, "attack.attacks": "pgd"}),
        ("rcil_qud.py:rtc,rft", {"method.regularizer": "rft", "method.consistency_weight": 0.2}),
        ("offline.py:cifar10", {"method.name": "vanilla", "data.unlabeled": "none"}),
        ("offline.py:icarl,cifar100", {"method.epochs": 70, "optimizer.weight_decay": 2e-3}),
        ("offline.py:dmc,cifar100", {"data.external_name": "cifar10", "setting": "class_il"}),
        ("offline.py:mtat_lower,cifar10", {"method.drops": (0.5, 0.75), "attack.steps": 20}),
    ],
)
def test_the_offline_words_set_their_fields(spec, expected):
    assert fields(f"--config=configs/{spec}").items() >= expected.items()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("online.py:er --config.model.name=fast", {"model.width": 64, "model.stride": 2}),
        ("online.py --config.model.stride=1 --config.model.name fast", {"model.stride": 1}),
        ("online.py --config.model.name=resnet", {"model.width": 12}),
        ("cil_qud.py:fast --config.model.name=resnet", {"model.blocks": (2, 2, 2, 2)}),
        ("online.py:vit_b16 --config.model.name=resnet", {"model.pretrained": ""}),
        (
            "online.py:vit_b16 --config.model.name=resnet --config.model.pretrained=other",
            {"model.pretrained": "other", "model.frozen": True},
        ),
        ("offline.py:icarl --config.optimizer.name=muon", {"optimizer.momentum": 0}),
        ("offline.py:icarl --config.optimizer.name=sgd", {"optimizer.momentum": 0.9}),
        ("cil_qud.py:fast,digits", {"method.batch_size": 8, "model.name": "fast"}),
    ],
)
def test_another_part_comes_without_the_old_ones_fields(arguments, expected):
    assert fields(*f"--config=configs/{arguments}".split()).items() >= expected.items()


@pytest.mark.parametrize("field", ["width=8", "pixel_mean=(0.5,0.5,0.5)", "large_stem"])
def test_a_field_that_a_pretrained_backbone_would_ignore_is_refused(field):
    with pytest.raises(UserError, match="applies to the ResNet that is trained from scratch"):
        fields("--config=configs/online.py:vit_b16", f"--config.model.{field}")


def test_a_command_completes_its_config_once(monkeypatch, tmp_path):
    completed = []

    def counting(config):
        completed.extend([config] * ("seed" in config))  # The others ask for a part's defaults.
        return complete(config)

    for module in (configs, flags):
        monkeypatch.setattr(module, "complete", counting)
    monkeypatch.setattr(cli.process, "prepare", lambda: None)
    assert cli.main(["train", OPENACL, f"--workdir={tmp_path}", "--dry_run"]) == 0
    assert len(completed) == 1


def test_overrides_work_in_any_order_and_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = "--config.model.blocks=1 --config.model.blocks=3,4 "
    arguments += "--config configs/online.py:single --config.seed 7 --config.attack.epsilon=4/255"
    expected = {"model.blocks": (3, 4), "seed": 7, "method.name": "single"}
    expected["attack.epsilon"] = 4 / 255
    assert fields(*arguments.split()).items() >= expected.items()


@pytest.mark.parametrize(
    ("setting", "fraction", "size"),
    [
        ("task_il", 0.2, 500),
        ("task_il", 0.5, 1000),
        ("class_il", 0.2, 2000),
        ("class_il", 0.5, 4000),
    ],
)
def test_the_memory_follows_the_label_fraction(setting, fraction, size):
    config = {
        "setting": setting,
        "data": {"label_fraction": fraction},
        "method": {"memory_size": 0},
    }
    blueprint = build_blueprint(config)
    assert blueprint.method.memory_size == blueprint.spec.stored()["method"]["memory_size"] == size


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "give one config"),
        ("--config=configs/opnacl.py", "no config file configs/opnacl.py"),
        (f"{OPENACL}:cifar1000", "did you mean cifar100?"),
        (f"{OPENACL}:cifar10,cifar100", "exclude each other"),
        (
            f"{OPENACL}:er",
            "no word 'er'; it goes with configs/offline.py:er or configs/online.py:er",
        ),
        (f"{OPENACL}:few_labels", "it goes with configs/openacl.py:openacl_plus,few_labels"),
        (f"{OPENACL}:b0_inc10", "it goes with configs/cil_qud.py:b0_inc10 or configs/offline"),
        (f"{OPENACL}:rkd", "it goes with configs/rcil_qud.py:rkd"),
        (f"{OPENACL} --config.sed=1", "did you mean --config.seed?"),
        (f"{OPENACL} --config.learning_rate=1", "did you mean --config.method.learning_rate?"),
        (f"{OPENACL} --workdri=a", "did you mean --workdir?"),
        (f"{OPENACL} --config.seed=1e3", "config.seed"),
        (f"{OPENACL} --config.seed=-1", "seed must be at least 0"),
        (f"{OPENACL} config.seed=1", "unexpected argument 'config.seed=1'"),
        (f"{OPENACL} --config.method.flip false", "unexpected argument 'false'"),
        (f"{OPENACL} --config.method.name=er", "config word"),
        (f"{OPENACL} --config.setting=class_il", "config word"),
        (f"{OPENACL} --config.method.xyz=1", "add --help"),
        (f"{OPENACL}:custom --config.data.path=.", "inside the data"),
        (
            f"{OPENACL} --config.data.unlabeled=mixed --config.data.external_name=custom",
            "--config.data.external_path",
        ),
        (f"{OPENACL} --config.method.learning_rate=nan", "method.learning_rate must be a finite"),
        (f"{OPENACL} --config.method.proxy_init=zero", "one of uniform, normal, xavier, kaiming"),
        (f"{OPENACL} --config.method.memory_size=3", "method.memory_size must be at least 4"),
        (f"{OPENACL} --config.model.blocks=a,b", "model.blocks must be whole numbers"),
        (f"{OPENACL} --config.data.num_tasks=11", "need 11 classes, but digits has 10"),
        (f"{OPENACL} --config.data.path=here", "sized for the digits"),
        (f"{OPENACL}:cifar100 --config.data.path=nowhere", "nowhere"),
        ("--config=configs/cil_qud.py:icarl", "offline.py"),
        ("--config=configs/cil_qud.py:stanford_cars", "use the word custom"),
        ("--config=configs/cil_qud.py:rkd", "rcil_qud.py"),
        ("--config=configs/cil_qud.py --config.method.queried_per_class=999", "the pool has"),
        (f"{OPENACL} --config.method.memory_size=1000000000", "lower method.memory_size"),
        ("--workdir=nowhere", "nowhere is not a run's work folder"),
        (f"{OPENACL} --config.method.epochs={10**400}", "method.epochs is too large"),
        ("--config=configs/cil_qud.py --config.method.drops=60,80", "shares of the epochs"),
        ("--config=configs/rcil_qud.py --config.attack.epsilon=8", "attack.epsilon is for pixels"),
        ("--config=configs/online.py:single --config.method.memory_size=9", "no option"),
    ],
)
def test_a_mistake_gives_one_line(arguments, message, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli.process, "prepare", lambda: None)
    assert cli.main(["train", *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and message in line


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def get_config(:", "SyntaxError|syntax"),
        ("x = 1", "get_config"),
        ("def get_config(): 1 / 0", "division"),
    ],
)
def test_a_broken_config_file_gives_one_line(source, message, tmp_path):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(UserError, match=message):
        fields(f"--config={tmp_path / 'mine.py'}")


def test_fields_that_a_config_file_leaves_out_have_defaults_and_can_be_overridden(tmp_path):
    source = "import ml_collections\ndef get_config(): return ml_collections.ConfigDict()"
    (tmp_path / "mine.py").write_text(source)
    given = fields(f"--config={tmp_path / 'mine.py'}", "--config.seed=3", "--noconfig.method.flip")
    assert (given["seed"], given["method.flip"], given["method.memory_size"]) == (3, False, 0)


def test_a_dictionary_is_checked_like_flags():
    with pytest.raises(UserError, match=r"no option data\.nam; did you mean name"):
        configs.complete({"data": {"nam": "digits"}})
    with pytest.raises(UserError, match=r"method\.epochs must be of type int"):
        configs.complete({"method": {"epochs": "2"}})
    with pytest.raises(UserError, match="method must be a dictionary of fields, not 'er'"):
        configs.complete({"method": "er"})


def test_muon_orthogonalises_the_convolutions_and_leaves_the_rest_to_adam():
    rng = np.random.default_rng(0)
    # Its columns differ a hundredfold in length.
    grads = {
        "kernel": jnp.asarray(rng.normal(size=(3, 3, 4, 5)) * np.geomspace(1, 100, 5)),
        "head": jnp.asarray(rng.normal(size=(4, 5))),
    }
    optimizer = Optimizer(name="muon")(0.1)
    updates, _ = optimizer.update(grads, optimizer.init(grads), grads)
    lengths = np.linalg.svd(updates["kernel"].reshape(-1, 5), compute_uv=False)
    assert lengths == pytest.approx(np.full(5, 0.1), abs=0.035)
    expected = optax.nadam(0.03).update(grads["head"], optax.nadam(0.03).init(grads["head"]))[0]
    np.testing.assert_allclose(updates["head"], expected, rtol=1e-5)
