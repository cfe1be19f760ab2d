"""What an accelerator is given, and the scripts that check it. `.ci/run` runs its real compiler."""

import argparse
import json
import os
import re
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
from scipy import stats

from benchmarks.accelerators import (
    agenda,
    cases,
    compile_check,
    compile_table,
    first_steps,
    gpu_compiler,
    programs,
)
from ocl_jax import _arrays, cli, kmeans, neighbors
from ocl_jax.methods.online.fact import mixing_share
from ocl_jax.methods.optimizers import muon
from ocl_jax.models import layers
from tests.support import QUICK_COMPILER, ROOT, STEPPING, lowered_for

RNG = np.random.default_rng(0)
POINTS = RNG.normal(size=(6, 4)).astype(np.float32)
STAGES = ("headline",)  # `.ci/run` rehearses all.
# As XLA prints a compiled program.
HLO = """HloModule step

%inner (a: f32[2]) -> f32[4] {
  ROOT %c = f32[4] concatenate(%a, %a), dimensions={0}
}

%softmax (a: f32[2]) -> f32[4] {
  %i = f32[2] copy(%a)
  ROOT %f = f32[4] fusion(%i), kind=kCustom, calls=%inner
}

%body (a: f32[4]) -> f32[4] {
  ROOT %sum = f32[4] all-reduce-start(%a), to_apply=%add
}

ENTRY %main (a: f32[2]) -> f32[4] {
  %k = f32[2] copy(%a)
  %safe = f32[4] fusion(%k), kind=kLoop, calls=%inner
  %risk = f32[4] fusion(%k), kind=kCustom, calls=%softmax, backend_config={"kind":"__triton"}
  %conv = f32[4] custom-call(%risk), custom_call_target="__cudnn$convForward"
  %fixed = f32[4] while(%conv), body=%body, backend_config={"known_trip_count":{"n":"5"}}
  ROOT %open = f32[4] while(%fixed), body=%body
}
"""


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_muon_is_optaxs_without_its_loops(platform):
    shapes = [(3, 3, 4, 8), (3, 3, 8, 8), (3, 3, 8, 8), (1, 1, 4, 8), (1, 1, 2, 5), (8, 3)]
    grads = [RNG.normal(size=shape).astype(np.float32) for shape in shapes]
    matrix = optax.contrib.MuonDimensionNumbers((0, 1, 2), 3)
    original = optax.contrib.muon(
        0.1, beta=0.9, adam_learning_rate=0.03, muon_weight_dimension_numbers=[*[matrix] * 5, None]
    )

    def update(optimizer, grads):
        return optimizer.update(grads, optimizer.init(grads), grads)[0]

    ours = lowered_for(platform, lambda grads: update(muon(0.1), grads), grads)
    wanted = jax.jit(lambda grads: update(original, grads))(grads)
    for found, expected in zip(ours.call(grads), wanted, strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-5)
    # Five rounds of three products, for each shape or for each number of outputs.
    assert ours.mlir_module().count("stablehlo.dot_general") == 15 * {"cpu": 4, "cuda": 2}[platform]


@pytest.mark.parametrize(
    "decide",
    [
        lambda x: kmeans.cosine_kmeans(x, x[:2]),
        lambda x: neighbors.vote(x, x, np.arange(6), 3),
        lambda x: neighbors.offer(neighbors.start_query(x, 1), x, x, np.arange(6)).rows,
        lambda x: _arrays.cosine(x, x),
    ],
    ids=["k-means", "vote", "query", "cosine"],
)
def test_products_that_decide_ask_for_full_precision(decide):
    text = lowered_for("tpu", decide, POINTS).mlir_module()
    products = re.findall(r"stablehlo.dot_general.*", text)
    assert products and all("[HIGHEST, HIGHEST]" in line for line in products)


@pytest.mark.parametrize("alpha", [0.2, 2.0])
def test_facts_mixing_share_is_a_beta_draw_without_a_loop(alpha):
    keys = jax.random.split(jax.random.key(0), 20_000)
    program = lowered_for("cuda", jax.vmap(lambda key: mixing_share(key, alpha)), keys)
    assert stats.kstest(program.call(keys), stats.beta(alpha, alpha).cdf).statistic < 0.02
    assert "stablehlo.while" not in program.mlir_module()


def test_a_concatenation_and_its_gradient_are_fenced():
    def joined(x):
        return sum(map(jax.numpy.sum, _arrays.split(_arrays.join([x, 2 * x]) ** 2, (2, 10))))

    text = lowered_for("cuda", jax.value_and_grad(joined), POINTS).mlir_module()
    results = re.findall(r"(%\w+) = stablehlo.concatenate", text)
    assert len(results) == 2
    assert all(f"optimization_barrier {result} " in text for result in results)


def test_the_check_counts_what_is_launched_and_finds_a_risky_fusion():
    assert gpu_compiler.count(HLO) == gpu_compiler.Counts(
        kernels=4, copies=1, loops=2, waits=1, collectives=1, unsafe_fusions=1
    )


@pytest.mark.parametrize(
    ("step", "outcome"),
    [
        (jax.jit(lambda x: jax.pure_callback(np.sort, x, x)), "calls back to the host"),
        (lambda x: jax.debug.print("{}", x), "calls back to the host"),
        (jax.numpy.sort, "ok"),
    ],
)
def test_the_check_fails_on_a_host_callback(step, outcome, monkeypatch):
    monkeypatch.setattr(gpu_compiler, "cards", lambda _: jax.devices()[:1])
    monkeypatch.setattr(programs, "of_case", lambda *_: [programs.Program("step", step, (POINTS,))])
    chosen = {"cases": ["er"], "precisions": ["float32"], "targets": ["tpu"], "programs": ()}
    (row,) = compile_check.check(argparse.Namespace(**chosen, jobs=1), [])
    assert row["outcome"] == outcome


def test_the_documented_table_is_the_stored_checks_and_has_every_method():
    rows = compile_check.read(compile_table.MEASURED)
    assert compile_table.table(rows) in (ROOT / "docs/compile_check.md").read_text()
    assert {row["case"] for row in rows} >= STEPPING.keys()


def test_first_steps_notice_a_convolution_that_is_wrong_only_on_an_accelerator(monkeypatch):
    right = layers._convolve_with_xla
    monkeypatch.setattr(layers, "_convolve_with_xla", lambda x, w, s: right(x, w[::-1], s))
    monkeypatch.setattr(layers, "_convolve", layers._convolve.__wrapped__)  # Not from jit's cache.
    tiny = {"model.width": 3, "model.blocks": (1,)}
    found = first_steps.differences(cases.experiment("configs/online.py:single", tiny))
    assert found["update"] > first_steps.TOLERANCES["update"]


def half_hour(folder, *arguments):
    script = [
        sys.executable,
        "-m",
        "benchmarks.accelerators.first_half_hour",
        "--out=out",
        *arguments,
    ]
    cache = {"JAX_COMPILATION_CACHE_DIR": str(folder / "xla")}
    environment = os.environ | QUICK_COMPILER | cache | {"PYTHONPATH": str(ROOT)}
    return subprocess.run(script, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.slow
def test_the_first_half_hour_stops_in_time_continues_and_can_be_committed(tmp_path):
    out = tmp_path / "out/miniature"
    hurried = half_hour(tmp_path, "--miniature", "--minutes=0.26")
    assert hurried.returncode == 0, hurried.stderr
    outcomes = {k: v["outcome"] for k, v in json.loads((out / "jobs.json").read_text()).items()}
    assert tuple(dict.fromkeys(title.split("/")[0] for title in outcomes)) == agenda.STAGES
    assert outcomes["headline/openacl_values"] == "stopped"
    assert outcomes["cil_qud/cil_qud"] == "not reached"

    some = "--miniature", "--stages", *STAGES
    whole = half_hour(tmp_path, *some)
    assert whole.returncode == 0, whole.stdout
    records = json.loads((out / "jobs.json").read_text())
    outcomes = {record["outcome"] for title, record in records.items() if title.startswith(STAGES)}
    assert outcomes <= {"done", "skipped: PyTorch is not installed"}
    assert json.loads("".join(records["headline/openacl_values"]["printed"]))["agrees"]
    assert len(list(out.glob("runs/*/results.json"))) == 2
    for text in (path.read_text() for path in out.rglob("*.*")):
        assert str(tmp_path) not in text and str(ROOT) not in text
    assert cli.main(["report", str(out / "runs")]) == 0
    assert " after " not in half_hour(tmp_path, *some).stdout


@pytest.mark.slow
def test_the_first_half_hours_real_commands_are_accepted(monkeypatch, tmp_path):
    monkeypatch.setattr(cli.process, "prepare", lambda: None)
    monkeypatch.chdir(tmp_path)
    assert all(job.lacks for job in agenda.jobs(tmp_path, False) if job.stage in agenda.STAGES[3:])
    for name in ("cifar10", "cifar100"):
        (tmp_path / name).mkdir()
    monkeypatch.setattr(agenda, "needs_download", lambda _: False)
    jobs = list(agenda.jobs(tmp_path, False))
    assert {job.name for job in jobs} >= {f"{name}_values" for name in STEPPING}
    assert {job.stage for job in jobs[:6]} == {"headline"}
    for job in (job for job in jobs if not job.prints_result):
        verb, *words = (word for word in job.command[3:] if not word.startswith("--data="))
        assert not job.lacks
        assert cli.main([verb, *words, "--dry_run" if verb == "sweep" else "--help"]) == 0
