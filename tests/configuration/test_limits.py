"""A size past its stated limit, or a state that cannot fit, is refused before it is allocated."""

import tracemalloc

import pytest

from ocl_jax.configuration import limits
from ocl_jax.configuration.blueprint import build_blueprint
from ocl_jax.errors import UserError

GB = 10**9


@pytest.fixture(autouse=True)
def _a_16_gb_machine(monkeypatch):
    monkeypatch.setattr(limits, "device_bytes", lambda: 16 * GB)


def config(method, field, value):
    given = {"setting": "class_il", "method": {"name": method}, "model": {"blocks": (1,)}}
    group, name = field.split(".")
    given[group][name] = value
    return given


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
        ("openacl", "method.num_proxies", 100_000),
        ("openacl", "method.kmeans_rounds", 10**18),
        ("icarl", "method.memory_per_class", 10**9),
        ("cil_qud", "method.first_batch_size", 10**9),
        ("mtat_lower", "method.attack_steps", 10**18),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_size_that_cannot_fit_is_named(method, field, value):
    with pytest.raises(UserError, match=field):
        build_blueprint(config(method, field, value), here=True)


def test_a_state_that_cannot_fit_is_refused_by_its_largest_part_and_not_allocated():
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=r"needs 40\.0 GB, .* allows it 16\.0 GB.* 'gram'"):
            build_blueprint(config("ranpac", "method.random_features", 10**5), here=True)
        assert tracemalloc.get_traced_memory()[1] < 0.3 * GB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("size", "here"), [(10**7, True), (10**9, False)])
def test_a_large_state_is_accepted_if_it_fits_or_is_only_planned(size, here):
    built = build_blueprint(config("er", "method.memory_size", size), here=here)
    assert built.method.memory_size == size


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
    monkeypatch.setattr(limits, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(limits, "_GROUPS", tmp_path)
    assert limits.host_bytes() == (limit or limits.psutil.virtual_memory().total)
