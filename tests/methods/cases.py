"""Every method that takes steps, small, in each of its settings."""

import pytest

from ocl_jax.methods import CILQUD, ER, METHODS, OpenACL
from ocl_jax.methods.offline.base import OfflineMethod
from tests.support import STEPPING, digit_add_on, small

CASES = {
    **{name: small(cls) for name, cls in STEPPING.items() if name != "gss"},
    **{
        f"{name}-class_il": small(cls, class_il=True, updates_per_batch=2)
        for name, cls in STEPPING.items()
        if not issubclass(cls, OfflineMethod) and name not in ("independent", "scr")
    },
    "scr": small(METHODS["scr"], class_il=True, crop_area=0.7, replay_size=30),
    "dvc-class_il": small(METHODS["dvc"], class_il=True, updates_per_batch=2, crop_area=0.7),
    # It holds on to the old classes, so that new ones need more training.
    "distillmatch-class_il": small(
        METHODS["distillmatch"], class_il=True, updates_per_batch=2, learning_rate=0.3, epochs=4
    ),
    "der++": small(METHODS["der"], label_weight=0.5),
    **{f"er-{name}": small(ER, add_on=digit_add_on(name)) for name in ("fixmatch", "simclr")},
    "cil_qud-authors": small(CILQUD, separate_passes=True, frozen_views=True, first_batch_size=32),
    "openacl-literal-growing": small(
        OpenACL,
        separate_replay=True,
        clean_labeled_view=False,
        replay_current_task=False,
        random_collisions=True,
        num_proxies=3,
        proxy_growth=3,
    ),
}


def on_its_worker(name):
    """A parameter for the worker that compiles this case's steps anyway."""
    protocol = "offline" if isinstance(CASES.get(name), OfflineMethod) else "online"
    return pytest.param(name, marks=pytest.mark.xdist_group(protocol))
