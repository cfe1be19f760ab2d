"""What cannot fit is refused from its shapes, and what can is not."""

import tracemalloc

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ocl_jax.configuration import config as configs
from ocl_jax.configuration import flags
from ocl_jax.configuration.blueprint import build_blueprint
from ocl_jax.configuration.config import complete
from ocl_jax.configuration.sizing import capacity
from ocl_jax.configuration.sizing.footprint import footprint
from ocl_jax.data import load_dataset
from ocl_jax.errors import UserError
from ocl_jax.methods import Single
from ocl_jax.training import register

GB = 10**9


class Linear(nn.Module):
    hidden: int = 8
    layers: int = 1

    @nn.compact
    def __call__(self, images, mask, train):
        x = images.reshape(len(images), -1)
        for _ in range(self.layers):
            x = nn.Dense(self.hidden)(x)
        return x


class Mine(Single):
    bank: int = 10
    copies: int = 2
    most_rows: int = 2
    turns: int = 1

    def init(self, key, image_shape):
        return super().init(key, image_shape).keeping(bank=jnp.asarray(np.zeros(self.bank)))

    def loss(self, key, state, batches, task):
        loss, rest = super().loss(key, state, batches, task)
        pixels = batches["labeled"].pixels
        loss += self.embed(state, jnp.concatenate([pixels] * self.copies)).sum()
        loss += self.embed(state, pixels[: self.most_rows]).sum()
        for _ in range(self.turns):
            loss *= 0.5
        return loss, rest


@pytest.fixture(autouse=True)
def _a_16_gb_machine(monkeypatch):
    monkeypatch.setattr(capacity, "device_bytes", lambda: 16 * GB)
    monkeypatch.setattr("ocl_jax.configuration.registry._entries", {})
    register("linear")(Linear)
    register("mine")(Mine)


def config(method, field, value):
    base = {"method": {"name": method}, "model": {"name": "linear"}, "data": {"first_tasks": 2}}
    if method in ("icarl", "cil_qud", "mtat_lower"):
        base["setting"] = "class_il"
    if method == "cil_qud":
        base["method"] |= {"queried_per_class": 9, "memory_per_class": 3, "neighbors": 5}
    if field.startswith(("model.width", "model.blocks")):
        base["model"] = {"width": 4, "blocks": (1,)}
    return configs.with_fields(configs.complete(base), {field: value})


@pytest.mark.parametrize(
    ("method", "field", "value"),
    [
        ("er", "method.memory_size", 10**9),
        ("er", "method.memory_size", 10**300),
        ("er", "method.replay_size", 10**9),
        ("er", "method.batch_size", 10**18),
        ("er", "method.epochs", 10**9),
        ("er", "method.updates_per_batch", 10**9),
        ("er", "model.width", 100_000),
        ("er", "model.blocks", (1, 10**9)),
        ("er", "model.blocks", (1,) * 16),
        ("er", "model.hidden", 10**9),
        ("er", "model.layers", 10**9),
        ("openacl", "method.num_proxies", 10**9),
        ("openacl", "method.num_proxies", 100_000),
        ("openacl", "method.kmeans_rounds", 10**18),
        ("icarl", "method.memory_per_class", 10**9),
        ("cil_qud", "method.first_batch_size", 10**9),
        ("mtat_lower", "method.attack_steps", 10**18),
        ("mine", "method.bank", 10**18),
        ("mine", "method.copies", 10**9),
        ("mine", "method.turns", 10**9),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_size_that_cannot_fit_is_named(method, field, value):
    with pytest.raises(UserError, match=rf"^{field}=.* is too large: the run (needs|would loop)"):
        build_blueprint(complete(config(method, field, value)), devices=1)


@pytest.mark.parametrize("side", [0, 1024])
def test_a_refusal_allocates_little_and_loads_no_enlarged_image(side):
    given = configs.with_fields(
        config("single", "method.batch_size", 10**9), {"data.image_size": side}
    )
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match="shrink its 1024x1024" if side else "batch_size"):
            build_blueprint(complete(given), devices=1)
        assert tracemalloc.get_traced_memory()[1] < 0.3 * GB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("method", "field", "value"),
    [
        ("er", "method.memory_size", 10**7),
        ("er", "method.epochs", 10**5),
        ("mine", "method.most_rows", 10**18),
    ],
)
def test_a_large_size_that_fits_or_only_caps_a_count_is_accepted(method, field, value):
    built = build_blueprint(complete(config(method, field, value)), devices=1)
    assert getattr(built.method, field.removeprefix("method.")) == value


def test_a_papers_config_fits_16_gb():
    fields = {"data.name": "digits", "data.class_order": "listed", "data.image_size": 32}
    fields |= {"data.external_name": "digits", "method.queried_per_class": 9, "data.first_tasks": 2}
    paper = configs.with_fields(flags.load("configs/cil_qud.py:cifar10").to_dict(), fields)
    assert build_blueprint(complete(paper), devices=1).method.backbone.width == 64


def test_an_ordinary_size_is_named_on_a_small_machine(monkeypatch):
    monkeypatch.setattr(capacity, "device_bytes", lambda: 10**6)
    with pytest.raises(UserError, match=r"memory_size=9000 is .* 1\.8 MB .* allows it 1\.0 MB"):
        build_blueprint(complete(config("er", "method.memory_size", 9000)), devices=1)


def test_a_run_that_is_only_planned_is_not_held_to_this_machine():
    planned = build_blueprint(
        complete(config("er", "method.memory_size", 10**9)), load=load_dataset
    )
    assert planned.method.memory_size == 10**9


def test_the_activations_that_a_gradient_keeps_are_counted_through_every_convolution():
    fields = {"model.width": 64, "model.blocks": (8,), "method.replay_size": 30_000}
    given = configs.with_fields(config("er", "model.width", 4), fields)
    with pytest.raises(UserError, match="is too large: the run needs"):
        build_blueprint(complete(given), devices=1)


def test_a_footprint_counts_products_that_are_held_together_and_nested_loops():
    def program(x):
        first = x @ x.T  # 40,000 bytes each.
        third = (first @ first) @ first

        def turn(total, _):
            return jax.lax.fori_loop(0, 7, lambda _, t: t + 1, total), None

        return jax.lax.scan(turn, third.sum() + jnp.ones(10**6).sum(), length=3)[0]

    found = footprint(jax.make_jaxpr(program)(np.ones((100, 1), np.float32)).jaxpr)
    assert (found.peak_bytes, found.largest_bytes, found.rounds) == (120_000, 4 * 10**6, 21)


@pytest.mark.parametrize(
    ("line", "files", "limit"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": "5000"}, 5000),
        ("0::/", {"memory.max": "7000\n"}, 7000),
        ("4:cpu,memory:/docker/a:b", {"memory/memory.limit_in_bytes": "9000"}, 9000),
        ("0::/job", {"job/memory.max": "max", "other/memory.max": "1"}, None),
    ],
)
def test_a_control_groups_limit_counts(line, files, limit, tmp_path, monkeypatch):
    for name, text in {"own": f"1:cpu:/other\n{line}\n", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(capacity, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(capacity, "_GROUPS", tmp_path)
    assert capacity.host_bytes() == (limit or capacity.psutil.virtual_memory().total)
