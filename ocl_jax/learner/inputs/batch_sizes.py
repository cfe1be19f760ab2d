"""How many images a backbone may take at once, so that a card of 16 GB is enough."""

from ocl_jax.models.pretrained import Pretrained

# The rest of a card is for the weights, the optimiser's state, and a second batch in flight.
_BUDGET_BYTES = 5 * 2**30


def for_features(backbone: Pretrained, most: int) -> int:
    """The images in one forward pass: `most`, halved until they fit."""
    return _fitting(_layer_bytes(backbone), most)


def for_gradients(backbone: Pretrained, most: int) -> int:
    """The images in one backward pass, which keeps the activations of every layer."""
    arrays = backbone.weights.arrays
    # All of a ResNet's later layers together hold about twice as much as its first.
    depth = len(arrays["params/blocks/gain1"]) if "params/blocks/gain1" in arrays else 3
    return _fitting(depth * _layer_bytes(backbone), most)


def _fitting(bytes_each: int, most: int) -> int:
    while most > 1 and most * bytes_each > _BUDGET_BYTES:
        most //= 2
    return most


def _layer_bytes(backbone: Pretrained) -> int:
    """An upper estimate of one image's float32 activations in the largest layer."""
    architecture, side = backbone.weights.architecture, backbone.image_size
    if architecture["kind"] == "resnet":
        return int(4 * 4 * (side // 2) ** 2 * architecture["width"])
    tokens = 1 + (side // architecture["smallest_size"]) ** 2
    width = len(backbone.weights.arrays["params/class_token"])
    return int(4 * (3 * architecture["heads"] * tokens**2 + 24 * tokens * width))
