"""Finds the settings of a backbone's JSON files that would ask for another network than ours."""

import json
from collections.abc import Collection, Mapping
from typing import Any

# What transformers may write into any model's config: provenance, labels and the form of outputs.
OF_TRANSFORMERS = frozenset(
    {"architectures", "model_type", "transformers_version", "dtype", "torch_dtype"}
    | {"id2label", "label2id", "num_labels", "problem_type", "finetuning_task"}
    | {"return_dict", "output_attentions", "output_hidden_states", "use_cache"}
    | {"initializer_range", "gradient_checkpointing", "chunk_size_feed_forward"}
    | {"attn_implementation"}
)


def unknown_settings(
    given: Mapping[str, Any] | None,
    accepted: Collection[str],
    required: Mapping[str, Any],
    group: str = "",
) -> list[str]:
    """Lists as `name=value` the settings that a reader neither follows nor knows to be harmless.

    A setting that is null is not set, and a name that starts with `_` is its library's own note.

    Args:
        given: The content of a file, or of one group in it.
        accepted: Settings that may have any value: the reader uses them, the tensors' shapes
            repeat them, or they do not change an image's features.
        required: Settings of which one value is implemented, and that value.
        group: Goes before each name.
    """
    return [
        f"{group}{name}={json.dumps(value)[:80]}"
        for name, value in (given or {}).items()
        if not (name in accepted or name.startswith("_") or value in (None, required.get(name)))
    ]
