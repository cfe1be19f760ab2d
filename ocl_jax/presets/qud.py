"""The words that `configs/cil_qud.py` and `configs/rcil_qud.py` share."""

from collections.abc import Mapping

from ml_collections import ConfigDict

from ocl_jax.configuration.words import Fields, choose
from ocl_jax.presets.offline import offline_config

_VARIANTS: dict[str, Fields] = {
    # Figure 6.
    "largest_logit": {"method.query": "largest_logit"},
    "random_pick": {"method.query": "random"},
    # Section 5.4.
    "entropy": {"method.anchors": "entropy"},
    "svp": {"method.anchors": "svp"},
    # Every run reports these readouts; the word makes one of them the main one.
    "cem": {"method.readout": "cem"},
    "il2m": {"method.readout": "il2m"},
}


def qud_config(method: str, words: str, variants: Mapping[str, Fields]) -> ConfigDict:
    """`offline_config`, with the words for the query, the anchors and the readout."""
    for pair in (["largest_logit", "random_pick"], ["entropy", "svp"], ["cem", "il2m"]):
        choose(words, pair)
    return offline_config(method, words, {**_VARIANTS, **variants})
