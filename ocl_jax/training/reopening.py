"""Opens the work folder of a finished run, and checks that nothing it rests on has changed."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import jax

from ocl_jax._keys import Purpose, key_for
from ocl_jax.configuration.blueprint import Blueprint, build_blueprint
from ocl_jax.configuration.spec import RunSpec
from ocl_jax.errors import DamagedError, UserError
from ocl_jax.methods import Method, State
from ocl_jax.training import migration, workdir
from ocl_jax.training.checkpoints import Checkpoints


def with_data(folder: Path, data_path: str = "") -> tuple[Blueprint, State]:
    """A finished run's blueprint, without its pool, and its last state.

    Args:
        folder: The run's work folder.
        data_path: Where the run's data is now, if it has moved.
    """
    spec = finished_spec(folder)
    if data_path and spec.preset == "digits":
        raise UserError("this run used the bundled digits, so it takes no --config.data.path")
    if not data_path and (path := spec.data.path) and not Path(path).exists():
        raise UserError(f"the run's data is no longer at {path}; give --config.data.path=DIR")
    spec, stored = (
        spec.with_data(path=data_path or spec.data.path),
        workdir.identity(folder)["fingerprints"],
    )
    blueprint = build_blueprint(spec, to_train=False, backbone=migration.backbone(spec, stored))
    if blueprint.fingerprints["data"] != stored.get("data"):
        raise UserError(f"these are not the images and labels that {folder} was trained on")
    require_same_code(folder, blueprint.fingerprints)
    shape = blueprint.scenario.labeled[0].image_shape
    return blueprint, last_state(folder, blueprint.method, shape, len(blueprint.scenario.tasks))


def require_same_code(folder: Path, now: Mapping[str, str]) -> None:
    """Refuses a run whose own code or pretrained weights now have other fingerprints."""
    then = workdir.identity(folder)["fingerprints"]
    both = ({k: x.get(k) for k in ("code", "backbone")} for x in (then, now))
    if changes := workdir.changed_inputs(*both):
        raise UserError(
            f"{' and '.join(changes)} since the run in {folder} was trained; "
            "undo the change, or train again in another --workdir"
        )


def finished_spec(folder: Path) -> RunSpec:
    """Returns the spec of the run in a folder, and refuses one that has not finished."""
    config = workdir.stored_config(folder)
    if not (folder / "results.json").is_file():
        raise UserError(f"the run in {folder} has not finished; its training command continues it")
    return RunSpec.of(config)


def last_state(folder: Path, method: Method, shape: Sequence[int], tasks: int) -> State:
    """The state after the last of so many tasks, for images of this shape."""
    template = jax.eval_shape(lambda: method.init(key_for(0, Purpose.INIT), shape))
    remedy = DamagedError(
        f"the last checkpoint in {folder} is missing or damaged; move results.json away and "
        "run the training command again"
    )
    try:
        restored = Checkpoints(folder / "checkpoints", backbone=method.backbone).newest(template)
    except DamagedError as error:
        raise remedy from error
    if not restored or len(restored[1].matrix) < (1 if method.merges_tasks else tasks):
        raise remedy
    return restored[0]
