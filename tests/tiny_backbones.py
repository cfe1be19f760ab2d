"""Tiny random networks, in the folders and under the tensor names that their publishers use."""

import functools
import json

import numpy as np
import safetensors.numpy

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def write_resnet(folder, width=2, image_size=16, bottleneck=False):
    """A timm ResNet-18 with `8 * width` features, or a ResNet-50. Returns the folder."""
    rng, tensors = np.random.default_rng(0), {}

    def add(conv, norm, outputs, inputs, size, gain=1):
        shape = (outputs, inputs, size, size)
        tensors[f"{conv}.weight"] = gain * rng.normal(size=shape) * (2 / np.prod(shape[1:])) ** 0.5
        for name, centre in (("weight", 1), ("bias", 0.1), ("running_mean", 0), ("running_var", 1)):
            tensors[f"{norm}.{name}"] = centre + rng.uniform(-0.2, 0.2, outputs)

    add("conv1", "bn1", width, 3, 7)
    inputs = width
    for stage, count in enumerate((3, 4, 6, 3) if bottleneck else (2, 2, 2, 2)):
        channels = width << stage
        outputs = 4 * channels if bottleneck else channels
        for name in (f"layer{stage + 1}.{block}" for block in range(count)):
            add(f"{name}.conv1", f"{name}.bn1", channels, inputs, 1 if bottleneck else 3)
            add(f"{name}.conv2", f"{name}.bn2", channels, channels, 3)
            if bottleneck:
                add(f"{name}.conv3", f"{name}.bn3", outputs, channels, 1, gain=0.3)
            if inputs != outputs:
                add(f"{name}.downsample.0", f"{name}.downsample.1", outputs, inputs, 1)
            inputs = outputs
    trained = {"mean": MEAN, "std": STD, "input_size": [3, image_size, image_size]}
    kind = "resnet50" if bottleneck else "resnet18"
    return _write(folder, {"architecture": kind, "pretrained_cfg": trained}, tensors)


def write_vit(folder):
    """`write_dinov2`'s network, 18 wide and without its gains, under timm's names."""
    tensors = safetensors.numpy.load_file(write_dinov2(folder, width=18) / "model.safetensors")
    names = {
        "embeddings.patch_embeddings.projection": "patch_embed.proj",
        "embeddings.position_embeddings": "pos_embed",
        "embeddings.": "",
        "encoder.layer": "blocks",
        "attention.output.dense": "attn.proj",
        "attention.attention.query": "attn.qkv",
        "layernorm": "norm",
    }
    renamed = {}
    for name, array in tensors.items():
        if "query" in name:
            parts = (tensors[name.replace("query", part)] for part in ("query", "key", "value"))
            array = np.concatenate(list(parts))
        renamed[functools.reduce(lambda x, pair: x.replace(*pair), names.items(), name)] = array
    kept = {k: x for k, x in renamed.items() if "attention" not in k and "layer_scale" not in k}
    trained = {"mean": MEAN, "std": STD, "input_size": [3, 8, 8]}
    return _write(folder, {"architecture": "vit_tiny_patch16_224", "pretrained_cfg": trained}, kept)


def write_dinov2(folder, width=16, depth=2, patch=4, image_size=8, gain=0.5):
    """A DINOv2 with `width` features, which compiles far sooner. Returns the folder."""
    rng, tensors = np.random.default_rng(0), {}

    def linear(name, *shape):
        tensors[f"{name}.weight"] = rng.normal(size=shape) * np.prod(shape[1:]) ** -0.5
        tensors[f"{name}.bias"] = rng.normal(size=shape[0]) / 10

    def norm(name):
        tensors[f"{name}.weight"], tensors[f"{name}.bias"] = rng.normal([[1], [0]], 0.1, (2, width))

    linear("embeddings.patch_embeddings.projection", width, 3, patch, patch)
    tokens = 1 + (image_size // patch) ** 2
    tensors["embeddings.cls_token"] = rng.normal(size=(1, 1, width)) / 10
    tensors["embeddings.position_embeddings"] = rng.normal(size=(1, tokens, width)) / 10
    for layer in (f"encoder.layer.{i}" for i in range(depth)):
        for name in ("attention.query", "attention.key", "attention.value", "output.dense"):
            linear(f"{layer}.attention.{name}", width, width)
        linear(f"{layer}.mlp.fc1", 2 * width, width)
        linear(f"{layer}.mlp.fc2", width, 2 * width)
        for i in (1, 2):
            norm(f"{layer}.norm{i}")
            tensors[f"{layer}.layer_scale{i}.lambda1"] = gain * rng.uniform(0.5, 1.5, width)
    norm("layernorm")
    config = {
        "model_type": "dinov2",
        "hidden_act": "gelu",
        "image_size": image_size,
        "patch_size": patch,
        "num_attention_heads": 2,
        "num_hidden_layers": depth,
        "layer_norm_eps": 1e-6,
    }
    return _write(folder, config, tensors)


def write_preprocessor(folder, **fields):
    """Gives a DINOv2 an image processor of its own. Returns the folder."""
    config = {"image_processor_type": "BitImageProcessor", **fields}
    (folder / "preprocessor_config.json").write_text(json.dumps(config))
    return folder


def _write(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    arrays = {name: array.astype(np.float32) for name, array in tensors.items()}
    safetensors.numpy.save_file(arrays, folder / "model.safetensors")
    return folder
