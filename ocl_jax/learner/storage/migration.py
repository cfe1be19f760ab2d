"""Turns what earlier releases stored in a model folder into today's values, as it is read."""

import itertools
from typing import Any

Entry = dict[str, Any]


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
