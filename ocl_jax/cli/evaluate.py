"""The `evaluate` verb."""

import os
from collections.abc import Sequence

from ocl_jax.cli.parser import Parser
from ocl_jax.configuration.flags import fraction, load
from ocl_jax.errors import UserError, reporting_os_errors
from ocl_jax.training import rescoring, workdir

_DESCRIPTION = """\
Scores a finished run on its test images, clean and under attack, and gives the worst case for each
image. A readout with an adaptive attack gets that too. An option that is left out takes the value
in the run's config.attack, whose defaults are given here.

For a model folder, the form is `ocl-jax evaluate MODEL FOLDER`; add --help to that.
"""


def main(arguments: Sequence[str]) -> None:
    """Scores the run that the arguments name, prints the table and stores it."""
    if _names_a_model(arguments):
        from ocl_jax.cli import evaluate_model

        return evaluate_model.main(arguments)
    given = {k: v for k, v in vars(_parser().parse_args(arguments)).items() if v is not None}
    folder, path = workdir.locate(given.pop("workdir")), given.pop("config.data.path", "")
    readouts = [name.strip() for name in given.pop("readouts", "").split(",") if name.strip()]
    seed = given.pop("seed", 0)
    if "config" in given:
        load(given.pop("config"))
    if not 0 <= seed < 2**31:
        raise UserError(f"seed must be from 0 to {2**31 - 1}, not {seed}")
    with reporting_os_errors(folder):
        scores = rescoring.rescore(folder, given, readouts=readouts, seed=seed, data_path=path)
        print(rescoring.table(scores), flush=True)
        print(f"Saved as {rescoring.save(folder, scores)}")
    return None


def _names_a_model(arguments: Sequence[str]) -> bool:
    """Returns whether the arguments name a model folder, since a run's folder comes alone."""
    has_two = len(arguments) > 1 and not any(word.startswith("-") for word in arguments[:2])
    return has_two or any(os.path.exists(f"{word}/model.json") for word in arguments)  # noqa: PTH110


def _parser() -> Parser:
    parser = Parser("evaluate", _DESCRIPTION)
    add = parser.add_argument
    add("workdir", metavar="WORKDIR", help="the run's folder")
    add("--attacks", metavar="LIST", help="any of pgd,apgd_ce,apgd_dlr, or none (pgd)")
    add("--epsilon", type=fraction, metavar="X", help="the most that a pixel may change (8/255)")
    add("--steps", type=int, metavar="N", help="PGD's steps (20)")
    add("--step_size", type=fraction, metavar="X", help="PGD's (epsilon/4; more below 10 steps)")
    add("--apgd_steps", type=int, metavar="N", help="steps of APGD and adaptive attacks (100)")
    add("--restarts", type=int, metavar="N", help="random starts of each attack (1)")
    add("--images", type=int, metavar="N", help="test images, spread over the tasks (0: all)")
    add("--readouts", metavar="LIST", help="such as primary,auxiliary (those that a run attacks)")
    add("--seed", type=int, metavar="N", help="for the random starts (0)")
    add("--config", metavar="FILE", help="the file that registers a run's own method or parts")
    add("--config.data.path", metavar="DIR", help="where the run's data is, if it has moved")
    return parser
