"""The examples of an offline method and of a pretrained family."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
import scipy.special

from ocl_jax import testing
from ocl_jax.configuration import flags
from ocl_jax.configuration.blueprint import build_blueprint
from ocl_jax.data import ImageSet
from ocl_jax.errors import UserError
from ocl_jax.learner import Learner
from ocl_jax.models import load_pretrained
from ocl_jax.models.pretrained.weights import FAMILIES
from ocl_jax.training import run
from tests.learner.pictures import write_classes
from tests.support import ROOT, quick

pytestmark = pytest.mark.usefixtures("own_code")
WIDTH = 8


def test_the_offline_method_keeps_the_contract_and_aligns_its_weights():
    config = flags.load(str(ROOT / "examples/my_offline_method.py"))
    blueprint = build_blueprint(quick(config, data__first_tasks=3))
    trial = testing.Trial(blueprint.method, blueprint.stages)
    for clause in testing.CLAUSES:
        clause(trial)
    lengths = np.linalg.norm(trial.states[-1].params["head"]["kernel"], axis=0)
    assert lengths[4:6].mean() == pytest.approx(lengths[:4].mean(), rel=1e-5)
    test = ImageSet.join(blueprint.scenario.test[:3])
    batch = test.take(np.arange(len(test)))
    scores = blueprint.method.predict(trial.states[-1], batch.pixels, trial.tasks[-1].task)
    assert np.mean(scores[:, :6].argmax(1) == batch.labels) > 0.6


@pytest.fixture
def tensors():
    """Those of a ViT of one layer and two heads, for images of four patches, saved in `vit`."""
    layer, square = "encoder.layer.0.", (WIDTH, WIDTH)
    shapes = {f"{layer}attention.attention.{name}": square for name in ("query", "key", "value")}
    shapes |= {f"{layer}{n}.dense": square for n in ("attention.output", "intermediate", "output")}
    shapes |= dict.fromkeys((f"{layer}layernorm_before", f"{layer}layernorm_after"), (WIDTH,))
    shapes |= {"layernorm": (WIDTH,), "embeddings.patch_embeddings.projection": (WIDTH, 3, 4, 4)}
    shapes = {f"{k}.weight": v for k, v in shapes.items()} | {f"{k}.bias": (WIDTH,) for k in shapes}
    shapes |= {
        "embeddings.cls_token": (1, 1, WIDTH),
        "embeddings.position_embeddings": (1, 5, WIDTH),
    }
    rng = np.random.default_rng(0)
    tensors = {k: rng.normal(0, 0.4, shape).astype(np.float32) for k, shape in shapes.items()}
    Path("vit").mkdir()
    safetensors.numpy.save_file(
        {f"vit.{k}": x for k, x in tensors.items()}, "vit/model.safetensors"
    )
    sizes = {"image_size": 8, "patch_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = {"model_type": "vit", "layer_norm_eps": 1e-12, **sizes}
    Path("vit/config.json").write_text(json.dumps(config))
    return tensors


def class_token(tensors, image):
    """The same network, one patch and one head at a time."""

    def layer(name, x):
        weight, bias = (tensors[f"{name}.{part}"] for part in ("weight", "bias"))
        if weight.ndim == 1:
            return weight * (x - x.mean()) / x.std() + bias
        return np.tensordot(weight, x, x.ndim) + bias

    planes, first = (2 * image - 1).transpose(2, 0, 1), "encoder.layer.0."
    tiles = [planes[:, y : y + 4, x : x + 4] for y in (0, 4) for x in (0, 4)]
    patches = [layer("embeddings.patch_embeddings.projection", tile) for tile in tiles]
    tokens = np.array([tensors["embeddings.cls_token"][0, 0], *patches])
    tokens += tensors["embeddings.position_embeddings"][0]
    normed = [layer(f"{first}layernorm_before", token) for token in tokens]
    query, key, value = (
        np.array([layer(f"{first}attention.attention.{name}", x) for x in normed])
        for name in ("query", "key", "value")
    )
    heads = (slice(0, 4), slice(4, 8))
    mixed = [scipy.special.softmax(key[:, h] @ query[0, h] / 2) @ value[:, h] for h in heads]
    x = tokens[0] + layer(f"{first}attention.output.dense", np.concatenate(mixed))
    hidden = layer(f"{first}intermediate.dense", layer(f"{first}layernorm_after", x))
    return layer(
        "layernorm", x + layer(f"{first}output.dense", hidden * scipy.special.ndtr(hidden))
    )


@pytest.mark.slow
def test_the_family_reads_its_weights_for_a_run_and_for_a_model_folder(tensors):
    with pytest.raises(UserError, match="is of the kind 'vit'"):
        load_pretrained("vit")
    Path("mine.py").write_text((ROOT / "examples/my_family.py").read_text())
    config = flags.load("mine.py")
    backbone, images = load_pretrained("vit"), np.random.default_rng(0).random((2, 8, 8, 3))
    found = jax.jit(backbone.apply, static_argnums=3)(
        backbone.pretrained_variables(), images, None, False
    )
    np.testing.assert_allclose(found, [class_token(tensors, x) for x in images], atol=1e-5)

    config.model.pretrained, config.data.first_tasks = "vit", 1
    config.method.learning_rate = 1.0  # A random network's features hardly vary.
    assert run(config, "run", progress=False)["metrics"]["acc"] > 65
    learner = Learner("model")
    learner.update(write_classes("labeled", {"cat": 0, "dog": 1}, count=5), backbone="vit")
    assert {p.label for p in learner.predict("labeled/dog")} == {"dog"}

    Path("mine.py").write_text(Path("mine.py").read_text() + "# Edited.")
    flags.load("mine.py")
    with pytest.raises(UserError, match="the pretrained weights have changed"):
        run(config, "run")
    del FAMILIES["transformers_vit"]
    with pytest.raises(UserError, match="first import the file that registers that"):
        list(Learner("model").predict(write_classes("new", {"ant": 2}, count=1)))
