"""Pretrained backbones against plain NumPy readings of the publishers' tensors."""

import hashlib
import http.server
import json
import os
import threading

import huggingface_hub.constants
import jax
import numpy as np
import pytest
import safetensors.numpy
import scipy.special

from ocl_jax.errors import UserError
from ocl_jax.models import load_pretrained
from ocl_jax.models.pretrained import embedding, files, transformer, weights
from ocl_jax.models.pretrained.embedding import PixelEmbedder
from tests.tiny_backbones import (
    MEAN,
    STD,
    write_dinov2,
    write_preprocessor,
    write_resnet,
    write_vit,
)

MASK = np.ones(3, bool)


def pixels(size):
    return np.random.default_rng(1).random((3, size, size, 3), np.float32)


def features(backbone, images):
    apply = jax.jit(backbone.apply, static_argnums=3)
    return apply(backbone.pretrained_variables(), images, MASK, False)


def numpy_resnet(t, x):
    def windows(x, size, stride, fill=0):
        padded = np.pad(x, [(0, 0), *[(size // 2,) * 2] * 2, (0, 0)], constant_values=fill)
        every = np.lib.stride_tricks.sliding_window_view(padded, (size, size), (1, 2))
        return every[:, ::stride, ::stride]

    def layer(x, conv, norm, stride=1):
        kernel = t[f"{conv}.weight"]
        x = np.einsum("nhwcij,ocij->nhwo", windows(x, kernel.shape[-1], stride), kernel)
        x = (x - t[f"{norm}.running_mean"]) / np.sqrt(t[f"{norm}.running_var"] + 1e-5)
        return x * t[f"{norm}.weight"] + t[f"{norm}.bias"]

    x = windows(layer(x, "conv1", "bn1", 2).clip(0), 3, 2, -np.inf).max((-2, -1))
    for name in sorted({".".join(name.split(".")[:2]) for name in t if name.startswith("layer")}):
        stride = 1 + (name.endswith(".0") and name != "layer1.0")
        strides = (1, stride, 1) if f"{name}.conv3.weight" in t else (stride, 1)
        y = x
        for i, own in enumerate(strides, 1):
            y = layer(y.clip(0), f"{name}.conv{i}", f"{name}.bn{i}", own)
        if f"{name}.downsample.0.weight" in t:
            x = layer(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        x = (x + y).clip(0)
    return x.mean((1, 2))


def numpy_layers(t):
    def linear(x, name):
        return x @ t[f"{name}.weight"].reshape(-1, x.shape[-1]).T + t[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
        return x * t[f"{name}.weight"] + t[f"{name}.bias"]

    return linear, norm


def numpy_dinov2(t, images):
    linear, norm = numpy_layers(t)
    tiles = images.reshape(3, 2, 4, 2, 4, 3).transpose(0, 1, 3, 5, 2, 4).reshape(3, 4, -1)
    x = linear(tiles, "embeddings.patch_embeddings.projection")
    x = np.concatenate([t["embeddings.cls_token"].repeat(3, 0), x], 1)
    x = x + t["embeddings.position_embeddings"]
    for name in ("encoder.layer.0", "encoder.layer.1"):
        q, k, v = (
            linear(norm(x, f"{name}.norm1"), f"{name}.attention.attention.{part}").reshape(
                3, 5, 2, 8
            )
            for part in ("query", "key", "value")
        )
        shares = scipy.special.softmax(np.einsum("nihd,njhd->nhij", q, k) / 8**0.5, -1)
        y = np.einsum("nhij,njhd->nihd", shares, v).reshape(x.shape)
        x = x + linear(y, f"{name}.attention.output.dense") * t[f"{name}.layer_scale1.lambda1"]
        y = linear(norm(x, f"{name}.norm2"), f"{name}.mlp.fc1")
        y = linear(y * scipy.special.ndtr(y), f"{name}.mlp.fc2")
        x = x + y * t[f"{name}.layer_scale2.lambda1"]
    return norm(x, "layernorm")[:, 0]


def numpy_vit(t, images):
    linear, norm = numpy_layers(t)
    tiles = images.reshape(3, 2, 4, 2, 4, 3).transpose(0, 1, 3, 5, 2, 4).reshape(3, 4, -1)
    x = np.concatenate([t["cls_token"].repeat(3, 0), linear(tiles, "patch_embed.proj")], 1)
    x = x + t["pos_embed"]
    for name in ("blocks.0", "blocks.1"):
        joined = linear(norm(x, f"{name}.norm1"), f"{name}.attn.qkv")
        q, k, v = np.moveaxis(joined.reshape(3, 5, 3, 3, 6), 2, 0)
        shares = scipy.special.softmax(np.einsum("nihd,njhd->nhij", q, k) / 6**0.5, -1)
        y = np.einsum("nhij,njhd->nihd", shares, v).reshape(x.shape)
        x = x + linear(y, f"{name}.attn.proj")
        y = linear(norm(x, f"{name}.norm2"), f"{name}.mlp.fc1")
        x = x + linear(y * scipy.special.ndtr(y), f"{name}.mlp.fc2")
    return norm(x, "norm")[:, 0]


@pytest.mark.parametrize(
    ("write", "reference"),
    [
        (write_resnet, numpy_resnet),
        (lambda folder: write_resnet(folder, bottleneck=True), numpy_resnet),
        (write_dinov2, numpy_dinov2),
        (write_vit, numpy_vit),
    ],
    ids=["resnet18", "resnet50", "dinov2", "vit"],
)
def test_features_match_a_plain_reading_of_the_tensors(tmp_path, write, reference):
    backbone = load_pretrained(str(write(tmp_path)))
    images = pixels(backbone.image_size)
    tensors = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    expected = reference(tensors, (images - MEAN) / STD)
    assert np.abs(expected[0] - expected[1]).max() > 0.01
    np.testing.assert_allclose(features(backbone, images), expected, atol=1e-4, rtol=1e-4)


def test_positions_are_resampled_with_pytorchs_kernel():
    # Halfway between two samples, Keys' kernel with a = -0.75 weighs -3, 19, 19 and -3 of 32.
    expected = [[16, 19, -3, 0, 0, 0], [0, -3, 19, 19, -3, 0], [0, 0, 0, -3, 19, 16]]
    np.testing.assert_allclose(32 * transformer._bicubic(6, 3), expected, atol=1e-5)


def test_only_an_unfrozen_backbone_has_parameters_and_images_are_resized(tmp_path):
    folder, images = str(write_dinov2(tmp_path)), pixels(5)
    frozen, free = (load_pretrained(folder, frozen=f, image_size=12) for f in (True, False))
    key = jax.random.key(0)
    assert "params" not in jax.eval_shape(lambda: frozen.init(key, images, MASK, False))
    variables = jax.jit(free.init, static_argnums=3)(key, images, MASK, False)
    assert jax.tree.all(jax.tree.map(np.array_equal, variables, free.pretrained_variables()))
    large = jax.jit(lambda x: jax.image.resize(x, (3, 12, 12, 3), "bicubic"))(images)
    np.testing.assert_allclose(features(free, images), features(frozen, large), atol=1e-5)


@pytest.mark.parametrize("frozen", [True, False])
def test_training_moves_the_statistics_unless_frozen(tmp_path, frozen):
    backbone = load_pretrained(str(write_resnet(tmp_path)), frozen=frozen, image_size=4)
    before = backbone.pretrained_variables()

    def statistics(variables):
        return variables["batch_stats"]["statistics"]["stem_norm"]["mean"]

    def trained(variables):
        return statistics(backbone.apply(variables, pixels(4), MASK, True, mutable=True)[1])

    assert np.array_equal(jax.jit(trained)(before), statistics(before)) == frozen


def edit_config(**changes):
    def edit(folder):
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | changes))

    return edit


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "model.safetensors").unlink(), "has no model.safetensors"),
        (lambda f: os.truncate(f / "model.safetensors", 9000), "is damaged"),
        (lambda f: (f / "config.json").write_text("[]"), "is damaged"),
        (edit_config(model_type="bert"), "of the kind 'bert'"),
        (edit_config(num_hidden_layers=3), "lacks 'encoder.layer.2"),
        (edit_config(num_attention_heads=3), "do not fit its config"),
        (edit_config(image_size=10), "a multiple of 4, not 10"),
    ],
)
def test_a_bad_folder_is_refused_with_its_cause(tmp_path, damage, message):
    damage(write_dinov2(tmp_path))
    with pytest.raises(UserError, match=message):
        load_pretrained(str(tmp_path))


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({}, {"embeddings.cls_token": np.ones((1, 2, 16), np.float32)}, "is damaged"),
        ({}, {"layernorm.weight": np.ones(16, np.int8)}, "is quantised"),
        ({"patch_size": 2}, {}, "not those of patch_size=2"),
        ({"layer_norm_eps": -1e6}, {}, "features are not finite"),
    ],
)
def test_weights_that_would_give_wrong_features_are_refused(tmp_path, config, tensors, message):
    edit_config(**config)(write_dinov2(tmp_path, depth=1))
    file = tmp_path / "model.safetensors"
    safetensors.numpy.save_file(safetensors.numpy.load_file(file) | tensors, file)
    with pytest.raises(UserError, match=message):
        PixelEmbedder(load_pretrained(str(tmp_path))).pixels(np.zeros((1, 8, 8, 3), np.uint8))


def edit_tensors(folder, added=(), prefix=""):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    tensors = {prefix + name: x for name, x in tensors.items()}
    extra = {name: np.ones(2, np.float32) for name in added}
    safetensors.numpy.save_file(tensors | extra, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("write", "change", "named"),
    [
        (write_resnet, {"model_args": {"act_layer": "silu"}}, 'model_args.act_layer="silu"'),
        (write_resnet, {"model_args": {"output_stride": 8}}, "output_stride=8"),
        (write_resnet, {"model_args": {"layers": [1, 1, 1, 1]}}, "layers="),
        (write_resnet, {"global_pool": "max"}, 'global_pool="max"'),
        (write_resnet, {"pretrained_cfg": {"input_size": [3, 8, 4]}}, "input_size="),
        (write_vit, {"global_pool": "avg"}, 'global_pool="avg"'),
        (write_vit, {"model_args": {"act_layer": "quick_gelu"}}, "act_layer="),
        (write_vit, {"model_args": {"img_size": [4, 16]}}, "img_size="),
        (write_vit, {"model_args": {"depth": 1}}, "blocks.1.attn"),
        (write_dinov2, {"a_later_invention": 0}, "a_later_invention=0"),
        (write_dinov2, {"num_hidden_layers": 1}, "encoder.layer.1.attention"),
    ],
)
def test_a_setting_that_is_not_followed_is_named(tmp_path, write, change, named):
    edit_config(**change)(write(tmp_path))
    with pytest.raises(UserError, match=named):
        weights.read(str(tmp_path))


@pytest.mark.parametrize(
    ("write", "name"),
    [
        (write_resnet, "layer1.0.se.fc1.weight"),
        (write_vit, "blocks.0.ls1.gamma"),
        (write_vit, "norm_pre.weight"),
        (write_dinov2, "embeddings.register_tokens"),
    ],
)
def test_a_tensor_that_no_layer_reads_is_named(tmp_path, write, name):
    edit_tensors(write(tmp_path), [name])
    with pytest.raises(UserError, match=name):
        weights.read(str(tmp_path))


@pytest.mark.parametrize(
    ("write", "change", "added", "prefix"),
    [
        (write_resnet, {"model_args": {"act_layer": "relu", "drop_rate": 0.1}}, ["fc.bias"], ""),
        (write_vit, {"model_args": {"img_size": [8, 8], "num_classes": 2}}, ["head.bias"], ""),
        (write_dinov2, {"id2label": {"0": "a"}}, ["classifier.weight"], "dinov2."),
    ],
)
def test_harmless_settings_and_a_classifier_change_nothing(tmp_path, write, change, added, prefix):
    plain = weights.read(str(write(tmp_path)))
    edit_config(**change)(tmp_path)
    edit_tensors(tmp_path, added, prefix)
    assert weights.read(str(tmp_path)) == plain


def test_a_vits_own_heads_and_size_are_followed(tmp_path):
    edit_config(model_args={"num_heads": 2, "img_size": 12})(write_vit(tmp_path))
    backbone = load_pretrained(str(tmp_path))
    assert (backbone.weights.architecture["heads"], backbone.image_size) == (2, 12)


def test_a_step_of_preprocessing_that_is_not_followed_is_named(tmp_path):
    own_backbone(write_dinov2(tmp_path), {"do_flip_channel_order": False})
    with pytest.raises(UserError, match="do_flip_channel_order=true"):
        own_backbone(tmp_path, {"do_flip_channel_order": True})


def test_a_missing_folder_is_not_taken_for_a_hub_name(tmp_path):
    with pytest.raises(UserError, match="neither a folder nor"):
        load_pretrained(str(tmp_path / "absent"))


@pytest.mark.parametrize(
    ("processor", "prepare"),
    [
        (
            {"image_mean": [0.5, 0.3, 0.1], "image_std": 0.25},
            lambda x: (x - [0.5, 0.3, 0.1]) / 0.25,
        ),
        ({"do_normalize": False, "image_mean": MEAN, "image_std": STD}, lambda x: x),
        ({"do_rescale": False, "image_mean": 120, "image_std": 60}, lambda x: (255 * x - 120) / 60),
        ({"rescale_factor": 2 / 255, "image_mean": 1, "image_std": 1}, lambda x: 2 * x - 1),
    ],
)
def test_a_backbones_own_preprocessing_is_applied(tmp_path, processor, prepare):
    backbone, images = own_backbone(write_dinov2(tmp_path), processor), pixels(8)
    tensors = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    expected = numpy_dinov2(tensors, prepare(images))
    np.testing.assert_allclose(features(backbone, images), expected, atol=1e-4, rtol=1e-4)


def own_backbone(folder, processor):
    write_preprocessor(folder, **processor)
    return load_pretrained(str(folder))


@pytest.mark.parametrize(
    ("processor", "side"),
    [
        ({"size": {"shortest_edge": 20}, "crop_size": {"height": 16, "width": 16}}, 16),
        ({"size": {"height": 20, "width": 20}, "crop_size": 16, "do_center_crop": False}, 20),
        ({"size": 14}, 12),
        ({"size": 20, "do_resize": False}, 8),
    ],
)
def test_a_backbones_own_image_size_is_the_default(tmp_path, processor, side):
    assert own_backbone(write_dinov2(tmp_path), processor).image_size == side


def test_the_usual_preprocessing_spelled_out_keeps_the_digest(tmp_path):
    digest = load_pretrained(str(write_dinov2(tmp_path))).digest
    usual = {"image_mean": MEAN, "image_std": STD, "rescale_factor": 0.00392156862, "crop_size": 8}
    assert own_backbone(tmp_path, usual).digest == digest
    other = own_backbone(tmp_path, usual | {"image_std": 0.5})
    assert other.digest != digest


@pytest.mark.parametrize(
    "processor", [{"image_std": 0}, {"image_mean": [1, 2]}, {"size": "x"}, {"rescale_factor": None}]
)
def test_an_unusable_preprocessor_is_refused(tmp_path, processor):
    with pytest.raises(UserError, match=r"is damaged: preprocessor_config\.json"):
        own_backbone(write_dinov2(tmp_path), processor)


REFUSALS = {"gated": (403, "GatedRepo"), "barred": (403, ""), "v9": (404, "RevisionNotFound")}


class Hub(http.server.BaseHTTPRequestHandler):
    """Answers with the headers that huggingface_hub's `file_download.py` reads."""

    def do_HEAD(self):
        _, _, model, _, revision, name = self.path.split("/")
        self.server.requests.append((self.command, name))
        if self.server.silent:
            self.server.finished.wait(60)
            return
        if refusal := REFUSALS.get(model) or REFUSALS.get(revision):
            self.send_response(refusal[0])
            self.send_header("X-Error-Code", refusal[1])
            self.end_headers()
            return
        commit = "1" * 40 if revision in ("old", "1" * 40) else "0" * 40
        file = self.server.folder / (model + "@old" * (commit[0] == "1")) / name
        content = file.read_bytes() if file.is_file() else b""
        self.send_response(200 if file.is_file() else 404)
        if not file.is_file():
            lacking = "Entry" if file.parent.is_dir() else "Repo"
            self.send_header("X-Error-Code", f"{lacking}NotFound")
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves each folder `tmp_path/MODEL` as `tiny/MODEL`, to a client with an empty cache."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.requests = tmp_path, []
        server.silent, server.finished = False, threading.Event()
        address, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert huggingface_hub.hf_hub_url("tiny/dino", "config.json").startswith(address)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.finished.set()
        server.shutdown()


def downloaded(hub):
    return [name for command, name in hub.requests if command == "GET"]


@pytest.mark.parametrize("own", [[], ["preprocessor_config.json"]])
def test_a_hub_name_is_downloaded_once_and_then_needs_no_hub(hub, tmp_path, own):
    folder = write_dinov2(tmp_path / "dino")
    if own:
        write_preprocessor(folder, image_std=0.5)
    assert weights.read("tiny/dino") == weights.read(str(folder))
    assert downloaded(hub) == ["config.json", *own, "model.safetensors"]
    hub.requests.clear()
    assert weights.read("tiny/dino") == weights.read(str(folder))
    assert hub.requests == []


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("absent", "no such model"),
        ("gated", "is gated"),
        ("barred", "403"),
        ("dino@v9", "no revision v9"),
        ("dino", "model.safetensors: the model has no such file"),
    ],
)
def test_the_hubs_refusal_is_passed_on(hub, tmp_path, name, cause):
    (write_dinov2(tmp_path / "dino") / "model.safetensors").unlink()
    with pytest.raises(UserError, match=cause):
        load_pretrained(f"tiny/{name}")


def test_a_revision_can_be_named(hub, tmp_path):
    for name, depth in (("dino", 2), ("dino@old", 1)):
        expected = weights.read(str(write_dinov2(tmp_path / name, depth=depth)))
        assert files.needs_download(f"tiny/{name}")
        assert weights.read(f"tiny/{name}") == expected
        assert not files.needs_download(f"tiny/{name}")
    assert weights.read(f"tiny/dino@{'1' * 40}") == expected != weights.read("tiny/dino")


def test_a_cache_without_the_preprocessor_asks_briefly_and_guesses_nothing(
    hub, tmp_path, monkeypatch
):
    write_preprocessor(write_dinov2(tmp_path / "dino"), image_std=0.5)
    for name in ("config.json", "model.safetensors"):
        huggingface_hub.hf_hub_download("tiny/dino", name)
    hub.silent, hub.requests = True, []
    with monkeypatch.context() as patch:
        patch.setattr(files, "PATIENCE_SECONDS", 0.3)
        with pytest.raises(UserError, match=r"did not give its preprocessor_config\.json"):
            weights.read("tiny/dino")
    assert len(hub.requests) <= 1
    hub.silent = False
    assert weights.read("tiny/dino").architecture["pixel_std"] == [0.5] * 3
    assert downloaded(hub) == ["preprocessor_config.json"]


@pytest.mark.parametrize(
    "change", [{"model_type": "bert"}, {"use_swiglu_ffn": True}, {"num_channels": 1}]
)
def test_an_unsupported_model_is_refused_before_its_weights_come(hub, tmp_path, change):
    edit_config(**change)(write_dinov2(tmp_path / "other"))
    with pytest.raises(UserError, match=f"{next(iter(change))}=|'bert'"):
        load_pretrained("tiny/other")
    assert {name for _, name in hub.requests} == {"config.json"}


def test_batches_in_threads_give_each_image_its_own_features(tmp_path, monkeypatch):
    monkeypatch.setattr(embedding, "usable_cores", lambda: 4)
    embedder = PixelEmbedder(load_pretrained(str(write_dinov2(tmp_path)), image_size=64))
    images = np.random.default_rng(0).integers(0, 256, (7, 64, 64, 3), np.uint8)
    assert embedder.batch_size == 2  # 256 patches each, as DINOv2 has at its own size.
    alone = np.concatenate([embedder.pixels(image[None]) for image in images])
    assert len(np.unique(alone[:, 0])) == 7
    np.testing.assert_allclose(embedder.pixels(images), alone, atol=1e-6)
