"""The settings of the online baselines that differ from their classes' defaults."""

from typing import Any

from ocl_jax._options import suggestion
from ocl_jax.configuration.words import Fields, applying
from ocl_jax.errors import UserError

BASELINES: dict[str, dict[str, Any]] = {
    "er": {},
    "joint": {},
    "single": {},
    "independent": {},
    "gem": {},
    "icarl": {},
    "gss": {},
    "der": {},
    "der++": {"method.logit_weight": 0.1, "method.label_weight": 0.5},
    "er_ace": {},
    "dvc": {},
    "distillmatch": {},
    # A tenth of the authors' weight: in so small a batch, most nearest rows are of another class.
    "orca": {"method.pair_weight": 0.1},
    "autonovel": {},
    "fact": {},
    "refresh": {},
    # A hundredth of the authors' inner rates, at which it stays at chance on batches of 10.
    "vr_mcl": {"method.inner_rate": 0.001, "method.inner_rate_step": 0.0025},
    "scr": {},
}
_BY_DATA: dict[str, dict[str, Any]] = {
    # The width divided by the number of tasks, as in the GEM paper.
    "independent,digits": {"model.width": 3},
    "independent,cifar10": {"model.width": 6},
    "independent,cifar100": {"model.width": 1},
    "independent,tiny_imagenet": {"model.width": 1},
    # The values of each method's own paper.
    "der,tiny_imagenet": {"method.logit_weight": 0.1},
    "dvc,cifar10": {"method.distance_weight": 2.0},
    "autonovel,cifar10": {"method.consistency_weight": 5.0, "method.ramp": 0.25},
    # 10 * 0.5 - log(100 / 5): among a task's 5 outputs it eases as the authors' 0.5 does among 100.
    "orca,task_il": {"method.largest_margin": 0.2},
    "er,split_cifar100": {"method.learning_rate": 0.1, "method.annealing": 0.0},
    "dvc,digits": {"method.crop_area": 0.7},
    "scr,digits": {"method.crop_area": 0.7, "method.replay_size": 30},
}
# The rates that validation images of CIFAR-100 chose; docs/results_openacl.md has the trials.
_RATES = {
    f"{method},{data},{setting}": {"method.learning_rate": rate}
    for setting, rate, methods in [
        ("task_il", 0.015, ["single", "gem", "icarl", "der", "er_ace", "dvc", "fact"]),
        ("task_il", 0.15, ["orca"]),
        ("class_il", 0.015, ["single", "icarl", "der"]),
        ("class_il", 0.15, ["er", "orca"]),
    ]
    for method in methods
    for data in ("cifar10", "cifar100", "tiny_imagenet")
}


def tuned_fields(baseline: str, data: str, setting: str) -> Fields:
    """The fields that a baseline's word sets, for this data set and setting."""
    if baseline not in BASELINES:
        hint = suggestion(baseline, BASELINES) or f"; they are {', '.join(BASELINES)}"
        raise UserError(f"tuned_as must be a baseline's word, not {baseline!r}{hint}")
    return applying(BASELINES | _BY_DATA | _RATES, {baseline, data, setting})
