"""Turns what earlier releases stored in a model folder into today's values, as it is read."""

import dataclasses
import itertools
import json
from typing import Any

import numpy as np

from ocl_jax.learner.classifier.arrays import Array, largest
from ocl_jax.learner.classifier.blend import Blend
from ocl_jax.learner.classifier.head import Head

Entry = dict[str, Any]
Parts = dict[str, dict[str, np.ndarray]]


def with_corrections(history: list[Entry]) -> list[Entry]:
    """Returns the updates of format version 1 or 2 with the corrections that they imply.

    Those versions kept no corrections, but version 2 describes each rename and merge in words.
    """
    migrated, renamed = history[:1], dict[str, Entry]()
    for number, (before, entry) in enumerate(itertools.pairwise(history), 2):
        change, names = str(entry.get("change")), {}
        targets = [n for n in entry["classes"] if change.endswith((f" to {n}", f" into {n}"))]
        if targets and change.startswith(("renamed ", "merged ")):
            gone = [n for n in before["classes"] if n not in entry["classes"] and n in change]
            names = dict.fromkeys(gone, max(targets, key=len))
        renamed = {
            old: one | {"new": names.get(one["new"], one["new"])}
            for old, one in renamed.items()
            if old not in entry["classes"]
        } | {old: {"old": [old], "new": new, "update": number} for old, new in names.items()}
        migrated.append({"corrections": list(renamed.values())} | entry)
    return migrated


def model_parts(parts: Parts, entry: Entry) -> tuple[Parts, "EarlierFlag", float]:
    """Returns today's arrays for those of version 1 or 2, with their flag and its threshold."""
    head, examples = dict(parts["head"]), parts["examples"]
    blend = {"blend": vars(Blend.plain(len(head["centre"])))}  # They had no patch features.
    if "spreads" in head:
        flag = EarlierFlag(head.pop("spreads"))
        parts = parts | {"head": head, "trial": {name: parts["trial"][name] for name in head}}
        return parts | blend, flag, entry["novelty_threshold"]

    def with_origins(rows: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        sources = np.frombuffer(json.dumps([""] * len(rows["keys"])).encode(), np.uint8)
        return rows | {"sources": sources, "updates": np.zeros(len(rows["keys"]), np.int32)}

    # Version 1 had no kernel regression, so its cosines make up for that half of the logits.
    head |= {name: 2 * head[name] for name in ("proxies", "novel")}
    head["trusted"] = np.zeros(len(head["novel"]), bool)
    head["landmarks"] = np.zeros((1, len(head["centre"])), np.float32)
    head["weights"] = np.zeros((1, len(head["proxies"]) + len(head["novel"])), np.float32)
    none = with_origins({name: column[:0] for name, column in examples.items()})
    parts = {"head": head, "trial": head, "examples": with_origins(examples), "calibration": none}
    return parts | blend, EarlierFlag(None), 1 - entry["threshold"]


@dataclasses.dataclass(frozen=True)
class EarlierFlag:
    """The novelty of a model that version 1 or 2 stored, which serves until its next update.

    Attributes:
        spreads: `[C]`, the mean distance of each class's images to its proxy; None in version 1.
    """

    spreads: np.ndarray | None

    def novelty(self, features: Array, head: Head) -> Array:
        """`[N]`, from 0 to 1."""
        if self.spreads is None:
            return 1 - head.classify(features)[1][:, 0]
        xp, count = features.__array_namespace__(), len(self.spreads)
        proxies = np.concatenate([head.proxies, head.novel])
        cosines = xp.where(proxies.any(1), head.project(features) @ proxies.T, -1)
        closest, labels = largest(cosines[:, :count], 1)
        rivals = 1 - largest(xp.pad(cosines, [(0, 0), (0, 5)]), 5)[0][:, 1:].mean(1)
        other = 2.2 * xp.sqrt(xp.asarray(self.spreads)[labels[:, 0]] * xp.abs(rivals))
        if head.trusted.any():
            other = xp.minimum(other, xp.where(head.trusted, 1 - cosines[:, count:], 1e9).min(1))
        own = xp.abs(1 - closest[:, 0])
        return own / (own + xp.abs(other) + 1e-9)
