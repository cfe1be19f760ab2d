"""Configs for the online protocol of OpenACL."""

from collections.abc import Mapping

from ml_collections import ConfigDict

from ocl_jax.configuration.words import Fields, applying, assemble, choose, choose_data, split
from ocl_jax.errors import UserError
from ocl_jax.presets import benchmarks
from ocl_jax.presets.baselines import tuned_fields

# The protocol of OpenACL's B.1 and C.3. A method takes the fields that it has.
_DATA: dict[str, Fields] = {
    "digits": {
        "preset": "digits",
        "model.width": 12,
        "model.blocks": (1, 1),
        "method.epochs": 5,
        "method.memory_size": 80,
        "method.num_proxies": 10,
        "method.novel_classes": 2,
        "method.flip": False,
        "method.pretraining_crop_area": 0.7,
        "add_on.flip": False,
        "add_on.crop_area": 0.7,
    },
    "cifar10": {"method.num_proxies": 10, "method.novel_classes": 4},
    "cifar100": {},
    "tiny_imagenet": {"method.num_proxies": 200, "method.novel_classes": 80},
    "stanford_cars": {
        "model.width": 64,
        "model.large_stem": True,
        "method.epochs": 10,
        "method.num_proxies": 196,
        "method.novel_classes": 98,
    },
    "custom": {},
    "features": {"model.name": "identity"},
}
_SETTINGS: dict[str, Fields] = {
    "task_il": {},
    "class_il": {"method.updates_per_batch": 3, "method.replay_size": 30},
}
_ADD_ONS: dict[str, Fields] = {name: {"add_on.name": name} for name in ("fixmatch", "simclr")}


def online_config(
    method: str, words: str, variants: Mapping[str, Fields] | None = None, *, tuned_as: str = ""
) -> ConfigDict:
    """Makes a config: the method's defaults, then the data set's, the setting's and the variants'.

    Args:
        method: The method's name.
        words: Comma-separated, in any order: a data set, a setting or a protocol, a pretrained
            backbone, an add-on and keys of `variants`.
        variants: For each word, the fields that it sets, under their dotted names. They apply in
            this mapping's order. A data set or a setting may have an entry too, and a key with
            commas applies when all of its words do. The key "" always applies.
        tuned_as: A baseline's word in `configs/online.py`, such as `er`. Its tuned settings for
            the data set and the setting apply before the variants, so that a method which builds
            on that baseline is compared with it on equal terms.
    """
    variants = {**_ADD_ONS, **(variants or {})}
    choose(words, [*_ADD_ONS])
    known = [*_SETTINGS, *benchmarks.ONLINE, *benchmarks.BACKBONES, *variants]
    benchmark = choose(words, ["", *benchmarks.ONLINE])
    data = benchmarks.data_for(benchmark, choose_data(words, _DATA, known), words)
    if benchmark and "task_il" in split(words):
        raise UserError(f"{benchmark} is a protocol in Class-IL; leave the word task_il out")
    setting = "class_il" if benchmark else choose(words, [*_SETTINGS])
    protocol = {**_DATA.get(data, {})}
    protocol |= benchmarks.fields(benchmark, data) if benchmark else _SETTINGS[setting]
    backbone = choose(words, ["", *benchmarks.BACKBONES])
    network = applying(variants, {data, setting, *split(words)}).get("model.name")
    if network == "fast" and (word := backbone or (data == "features" and data)):
        raise UserError(f"these words train the fast backbone from scratch; leave {word} out")
    if backbone:
        if data == "features":
            raise UserError(f"{backbone} takes images, and the word features stands for none")
        protocol |= benchmarks.BACKBONES[backbone]
    elif benchmark == "frozen" and data in ("digits", "features"):  # So that it needs no download.
        protocol["model.name"] = "identity"
    elif benchmark == "frozen":
        protocol |= benchmarks.BACKBONES["dinov2_small"]
    if tuned_as:
        protocol |= tuned_fields(tuned_as, data, benchmark or setting)
    return assemble(method, data, setting, protocol, words, variants)
