"""Adapters train inside a frozen backbone, with any method or on the first task alone."""

import dataclasses
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ocl_jax import cli
from ocl_jax.configuration import flags
from ocl_jax.configuration.blueprint import build_blueprint
from ocl_jax.data.plans import first_batches
from ocl_jax.errors import UserError
from ocl_jax.methods import METHODS, Ridge, base
from ocl_jax.methods.inference import blank_state
from ocl_jax.models import Adapter, LowRank, load_pretrained
from ocl_jax.models.pretrained.adapters import merged
from ocl_jax.testing import check_contract
from ocl_jax.training import checkpoints, frozen_features, loop, open_run, run
from tests.support import ROOT, checkpoints_in, initial, small, split_digits
from tests.tiny_backbones import write_dinov2, write_resnet, write_vit

pytestmark = pytest.mark.usefixtures("own_code")
IMAGES = np.random.default_rng(0).random((3, 8, 8, 3), np.float32)


def features(backbone, variables):
    return jax.jit(backbone.apply, static_argnums=3)(variables, IMAGES, np.ones(3, bool), False)


def variables_of(backbone):
    init = jax.jit(backbone.init, static_argnums=3)
    return init(jax.random.key(0), IMAGES, np.ones(3, bool), False)


@pytest.mark.parametrize("write", [write_vit, pytest.param(write_resnet, marks=pytest.mark.slow)])
def test_low_rank_adapters_start_as_the_frozen_network_and_merge_into_it(write):
    frozen = load_pretrained(str(write(Path("weights"))))
    adapted, plain = frozen.with_adapter(LowRank(rank=2)), frozen.pretrained_variables()
    variables, before = variables_of(adapted), features(frozen, plain)
    np.testing.assert_allclose(features(adapted, variables), before, atol=1e-6)

    own = jax.tree.map(
        lambda x: np.asarray(x) + 0.03 * np.sin(np.arange(x.shape[-1])), variables["params"]
    )
    after = features(adapted, variables | {"params": own})
    network = merged(own["adapter"], frozen.weights.variables)["params"]
    whole = {"batch_stats": plain["batch_stats"] | {"network": network}}
    assert np.abs(after - before).max() > 1e-3
    np.testing.assert_allclose(features(frozen, whole), after, atol=1e-5)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Shift(Adapter):
    part: str

    def init(self, key, depth, width):
        return jnp.zeros((depth, width)).at[1].set(jnp.sin(jnp.arange(width)))

    def change(self, params, block, part, inputs, outputs):
        assert inputs.shape == outputs.shape == (3, 5, 16)
        return outputs + params[block] * (part == self.part)


@pytest.mark.parametrize(
    ("part", "layer", "gain"),
    [
        ("query", "query", ""),
        ("value", "value", ""),
        ("attention", "mix", "gain1"),
        ("mlp", "narrow", "gain2"),
    ],
)
def test_a_change_to_a_part_of_one_block_is_that_of_its_bias(part, layer, gain):
    frozen = load_pretrained(str(write_dinov2(Path("vit"), depth=3)))
    adapted, plain = (
        frozen.with_adapter(Shift(part=part)),
        jax.tree.map(np.array, frozen.pretrained_variables()),
    )
    blocks = plain["batch_stats"]["network"]["blocks"]
    blocks[layer]["bias"][1] += np.sin(np.arange(16)) / (blocks[gain][1] if gain else 1)
    found = features(adapted, variables_of(adapted))
    np.testing.assert_allclose(found, features(frozen, plain), atol=1e-5)


def test_keys_and_values_may_gain_tokens():
    class Doubled(Shift):
        def change(self, params, block, part, inputs, outputs):
            return jnp.tile(outputs, (1, 2, 1)) if part in ("key", "value") else outputs

    frozen = load_pretrained(str(write_dinov2(Path("vit"))))
    adapted = frozen.with_adapter(Doubled(part=""))
    wanted = features(frozen, frozen.pretrained_variables())  # Attention is a weighted mean.
    np.testing.assert_allclose(features(adapted, variables_of(adapted)), wanted, atol=1e-5)


def tiny(spec, **fields):
    config = flags.load(spec)
    config.model.pretrained, config.data.first_tasks = str(write_dinov2(Path("vit"))), 2
    config.update_from_flattened_dict({k.replace("__", "."): v for k, v in fields.items()})
    return config


@pytest.mark.slow
def test_any_method_trains_and_stores_only_the_adapter():
    config = {
        "data": {"first_tasks": 2},
        "model": {"pretrained": str(write_dinov2(Path("vit")))},
        "adapter": {"name": "low_rank", "rank": 2},
        "method": {"name": "er", "memory_size": 40},
    }
    results, frozen = run(config, "run", progress=False), load_pretrained("vit")
    assert results["data"]["fingerprints"]["backbone"] == frozen.digest
    assert "a pretrained backbone" in results["beyond_protocol"]
    stored, _ = checkpoints._read(checkpoints_in(Path("run").absolute())[-1])
    assert not [name for name in stored if "network" in name]
    assert np.abs(stored["params:backbone:adapter:blocks:value:kernel:up"]).max() > 1e-3
    opened = open_run("run")
    weights = frozen.pretrained_variables()["batch_stats"]["network"]
    jax.tree.map(np.testing.assert_array_equal, opened.state.batch_stats["network"], weights)
    test = split_digits().test[1]
    batch = test.take(np.arange(len(test)))
    right = opened.predict(batch.images, task=1) == np.array(opened.class_names)[batch.labels]
    assert 100 * right.mean() == pytest.approx(results["accuracy_matrix"][-1][1], abs=1e-3)


@pytest.mark.slow
def test_the_first_task_trains_the_adapter_and_later_images_are_embedded_once(monkeypatch):
    frozen, scenario = load_pretrained(str(write_dinov2(Path("vit")))), split_digits()
    plain = small(Ridge, backbone=frozen.with_adapter(LowRank()), class_il=True, epochs=2)
    method, start = frozen_features.with_features(plain, scenario), initial(plain)
    pixels = scenario.test[0].take([0, 1]).pixels
    untrained = method.embed(start, pixels)
    first = loop.learn_task(method, start, scenario.tasks[0])
    second = loop.learn_task(method, first, scenario.tasks[1])
    assert first.step == second.step > 0
    jax.tree.map(np.testing.assert_array_equal, *(s.params["backbone"] for s in (first, second)))
    wanted = plain.embed(second, pixels)
    assert np.abs(wanted - untrained).max() > 1e-2
    np.testing.assert_allclose(method.embed(second, pixels), wanted, atol=1e-5)
    monkeypatch.delattr(base, "_embed")
    np.testing.assert_allclose(method.embed(first, pixels[::-1]), wanted[::-1], atol=1e-5)
    again = loop.learn_task(method, first, scenario.tasks[1])
    np.testing.assert_array_equal(*(s.params["head"]["kernel"] for s in (again, second)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openacl_plus", "gem", "independent", "dmc", "rcil_qud"])
def test_the_steps_of_other_kinds_of_method_trace_with_an_adapter(name):
    backbone = load_pretrained(str(write_dinov2(Path("vit")))).with_adapter(LowRank())
    cls, data = METHODS[name], split_digits().tasks[1]
    method = small(cls, backbone=backbone, class_il=cls.settings == ("class_il",))
    state = blank_state(method, (8, 8, 3))
    for phase in method.phases(state, data):
        batches = first_batches(phase.plan(np.random.default_rng(0)))
        after, _ = jax.eval_shape(phase.step, jax.random.key(0), state, batches, data.task, 0.1)
        assert list(after.params["backbone"]) == ["adapter"]


@pytest.mark.slow
def test_an_adapted_run_keeps_the_contract():
    check_contract(tiny("configs/frozen.py:ranpac,adapted,dinov2_small", method__epochs=2))


@pytest.mark.slow
def test_the_example_trains_its_own_adapter():
    assert (
        len(Path(shutil.copy(ROOT / "examples/my_adapter.py", "mine.py")).read_text().splitlines())
        < 50
    )
    results = run(tiny("mine.py", method__random_features=200), "run", progress=False)
    assert results["metrics"]["acc"] > 80 and "code" in results["data"]["fingerprints"]
    assert "an adapter trained on the first task" in results["beyond_protocol"]
    assert np.abs(open_run("run").state.params["backbone"]["adapter"]["up"]).max() > 1e-3
    config = tiny("mine.py")
    config.model.pretrained = str(write_resnet(Path("resnet")))
    with pytest.raises(UserError, match="Bottleneck needs a DINOv2"):
        run(config, "other", progress=False)


def test_an_adapter_that_could_learn_nothing_is_refused():
    Path("mine.py").write_text(
        (ROOT / "examples/my_adapter.py").read_text().replace('"mlp"', '"ff"')
    )
    config = tiny("mine.py")
    with pytest.raises(UserError, match="Bottleneck changes no feature"):
        build_blueprint(config)
    config.data.task_sizes = (1, 3)
    with pytest.raises(UserError, match="needs two classes or more"):
        build_blueprint(config)


@pytest.mark.parametrize("words", ["frozen.py:adapted", "online.py --config.adapter.name=low_rank"])
def test_an_adapter_without_a_pretrained_backbone_is_refused(words, capsys):
    assert cli.main(f"train --config=configs/{words} --dry_run".split()) == 1
    assert "an adapter needs a pretrained backbone" in capsys.readouterr().err
