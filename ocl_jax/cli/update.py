"""The `update` verb."""

from collections.abc import Sequence
from typing import Any

from ocl_jax._files import path_of
from ocl_jax._text import shortened
from ocl_jax.cli import layout
from ocl_jax.cli.parser import Parser
from ocl_jax.errors import UserError, reporting_os_errors
from ocl_jax.learner import Learner
from ocl_jax.learner.storage.folder import Folder
from ocl_jax.learner.updating.refit import is_finetuned
from ocl_jax.learner.updating.update import DEFAULT_BACKBONE
from ocl_jax.reporting.tables import aligned

_DESCRIPTION = """\
Learns from new images, and makes MODEL the first time. Earlier images need not exist any more: the
folder keeps copies of the labeled ones. If it is stopped, the same command continues it.
"""


def main(arguments: Sequence[str]) -> None:
    """Updates a model, rolls it back, or lists its updates."""
    given = vars(_parser().parse_intermixed_args(arguments))
    place, history, rollback = (given.pop(name) for name in ("model", "history", "rollback"))
    options = {name: value for name, value in given.items() if value is not None}
    learner = Learner(place)
    if history + rollback + bool(options) > 1:
        raise UserError("--rollback and --history take no other option")
    if history:
        _print_history(Folder(path_of(place)))
    elif rollback:
        print(f"The model is back at update {learner.rollback()}.")
    else:
        print(learner.update(**options))


def _print_history(folder: Folder) -> None:
    with reporting_os_errors(folder.path):
        history = folder.updates()
    rows: list[list[Any]] = [["Update", "Time", "Labeled", "Unlabeled", "Classes", "New"]]
    for number, entry in enumerate(history, 1):
        report = entry["report"]
        counts = (
            report["labeled"],
            report["unlabeled"],
            sum(bool(c.get("replay", 1)) for c in report["classes"]),
        )
        new = ", ".join(c["name"] for c in report["classes"] if c["new"])
        new = shortened(f"({entry['change']})" if "change" in entry else new) or "-"
        tuned = " (fine-tuned)" if is_finetuned([entry]) else ""
        rows.append([str(number), entry["time"], *counts, new + tuned])
    print("\n".join(aligned(rows, left=(1, 5))))


def _parser() -> Parser:
    parser = Parser("update", _DESCRIPTION)
    add = parser.add_argument
    many: dict[str, Any] = {"action": "append"}
    add("model", metavar="MODEL", help="the model's folder")
    add(
        "--labeled",
        metavar="DIR_OR_CSV",
        help="a folder for each class, or a table; may be repeated",
        **many,
    )
    add("--unlabeled", metavar="DIR_OR_FILE", help="any images; may be repeated", **many)
    add("--backbone", metavar="NAME_OR_DIR", help=f"for a new model ({DEFAULT_BACKBONE})")
    add("--image_size", type=int, metavar="N", help="for a new model (the backbone's own: 224)")
    add("--finetune_epochs", type=int, metavar="N", help="train adapters, kept if they gain (0)")
    add("--false_alarm_rate", type=float, metavar="X", help="known images flagged, to 0.5 (0.05)")
    add("--calibrate", metavar="DIR_OR_CSV", help="test images to set that rate on", **many)
    add("--rollback", action="store_true", help="undo the last update, for good")
    add("--history", action="store_true", help="list the updates")
    layout.add_flags(parser)
    return parser
