"""The launch scripts, with stand-ins for Python, Slurm's commands and gcloud."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs bash")
needs_flock = pytest.mark.skipif(not shutil.which("flock"), reason="a TPU's hosts run Linux")

MAIN = ["-m", "ocl_jax.main"]
AWKWARD = ["--config=a.py", "--workdir=my  runs/$(date); 'x' \"y\" `z` \\ * &", "", "a\nb"]
RECORD = 'printf "%s\\0" "${JAX_PLATFORMS:-}" "$@" > "called${SLURM_PROCID:-}"'
STAND_INS = {
    "python3": f'{RECORD}; exit "${{STATUS:-0}}"',
    "sbatch": 'while [[ $1 == -* ]]; do shift; done; SLURM_JOB_ID=7 SLURM_JOB_NODELIST=n exec "$@"',
    "srun": """
        while [[ $1 == -* ]]; do shift; done
        if [[ $1 == bash && -n ${SIGNAL_BATCH:-} ]]; then kill -TERM $PPID; fi
        for i in 0 1; do SLURM_NTASKS=2 SLURM_PROCID=$i "$@"; done""",
    "scontrol": """
        case "$*" in
          "show hostnames n") printf 'n1\\nn2\\n' ;;
          "show node n1") echo "   NodeAddr=first NodeHostName=n1" ;;
          "requeue 7") touch requeued ;;
          *) exit 1 ;;
        esac""",
    "squeue": 'echo "${STATE:-RUNNING}"',
    # The first node knows itself by a loopback address.
    "getent": """
        [[ $2 == first && -z ${UNKNOWN_NODE:-} ]] || exit 2
        if ((SLURM_PROCID)); then echo 192.0.2.1 STREAM; else echo 127.0.1.1 STREAM; fi""",
    "gcloud": """
        [[ " $* " == *" --worker=all "* && " $* " == *" --zone=z "* ]] || exit 2
        for host in "$HOSTS"/*; do
          case $4 in
            scp) cp "$5" "$host/${6#pod:}" ;;
            ssh) (cd "$host" && sh -c "${6#--command=}") ;;
            *) false ;;
          esac || exit
        done""",
}


def program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/usr/bin/env bash\n{body}\n")
    path.chmod(0o755)


def called(path):
    """The value of JAX_PLATFORMS that a stand-in saw, then its arguments."""
    return path.read_text().split("\0")[:-1]


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def checkout(tmp_path):
    root = tmp_path / "my checkout's"
    shutil.copytree(Path(__file__).parents[2] / "launch", root / "launch")
    for name in ("pyproject.toml", "README.md", "LICENSE", "ocl_jax/main.py", "configs/a.py"):
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).touch()
    return root


@pytest.fixture
def launch(tmp_path, checkout):
    for name, body in STAND_INS.items():
        program(tmp_path / "bin" / name, body)
    path = f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}"
    environment = {"PATH": path, "HOSTS": str(tmp_path / "hosts"), "TMPDIR": str(tmp_path)}

    def start(script, *arguments, how=subprocess.run, **variables):
        command = [checkout / "launch" / script, *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return how(command, cwd=tmp_path, env=environment | variables, **pipes)

    return start


@pytest.fixture
def hosts(tmp_path):
    folders = [tmp_path / "hosts" / name / "ocl_jax_tpu" for name in "ab"]
    for folder in folders:
        program(folder / ".uv/bin/uv", 'echo "$*" > installed; exit "${INSTALL_STATUS:-0}"')
        program(folder / ".venv/bin/python", STAND_INS["python3"])
    return folders


@pytest.mark.parametrize(
    ("arguments", "first", "last"),
    [
        (["gpu.sh", "--cuda=13"], ["python3", "-m", "venv"], [*MAIN, *AWKWARD]),
        (["slurm.sh", "--nodes=2", "--"], ["sbatch"], [*MAIN, *AWKWARD]),
        (["tpu.sh", "pod", "--zone=z", "--"], ["tar"], ["--worker=all", "--zone=z"]),
    ],
)
def test_a_dry_run_prints_whole_arguments_and_does_nothing(
    launch, hosts, tmp_path, arguments, first, last
):
    before = set(tmp_path.rglob("*"))
    done = launch(arguments[0], "--dry-run", *arguments[1:], *AWKWARD)
    assert (done.returncode, done.stderr) == (0, "")
    words = shlex.split(done.stdout)
    assert words[: len(first)] == first
    assert words[-len(last) :] == last
    assert set(tmp_path.rglob("*")) == before


def test_the_documented_launches_are_accepted(launch):
    page = (Path(__file__).parents[2] / "docs/launch.md").read_text().replace("\\\n", " ")
    commands = [shlex.split(line) for line in re.findall(r"^launch/(.*)", page, re.MULTILINE)]
    assert len(commands) == 3
    for script, *words in commands:
        done = launch(script, "--dry-run", *words)
        assert (done.returncode, done.stderr) == (0, "")
        assert "--config=configs/cil_qud.py:cifar10" in done.stdout


@needs_flock
@pytest.mark.skipif(not shutil.which("pkill"), reason="needs procps")
def test_the_documented_stop_signals_the_process_that_holds_the_pid_file(tmp_path):
    page = (Path(__file__).parents[2] / "docs/launch.md").read_text()
    (tmp_path / "ocl_jax_tpu").mkdir()
    host = "exec 9>>ocl_jax_tpu/pid; flock 9; echo $$ >ocl_jax_tpu/pid; echo; exec sleep 30"
    with subprocess.Popen(["bash", "-c", host], cwd=tmp_path, stdout=subprocess.PIPE) as run:
        run.stdout.readline()
        subprocess.run(re.search("--command='(.*)'", page)[1].split(), cwd=tmp_path, check=True)
    assert run.returncode == -signal.SIGTERM


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gpu.sh"], "give --config"),
        (["gpu.sh", "--cuda=11", "--config=a.py"], "12 or 13, not 11"),
        (["gpu.sh", "--cuda", "13", "--config=a.py"], "write --cuda=12 or"),
        (["gpu.sh", "--config=a.py"], "cannot find the program 'no python'"),
        (["slurm.sh", "--nodes=2", "--config=a.py"], "then --, then --config"),
        (["slurm.sh", "--", "--config=a.py", "--workdir", ":"], "a lone :"),
        (["slurm.sh", "--", "--config=a.py"], "cannot find the program 'no python'"),
        (["slurm_job.sh"], "submit this job with launch/slurm.sh"),
        (["tpu.sh", "pod", "--", "--workdir=a"], "then --, then --config"),
        (["tpu.sh", "--", "--config=a.py"], "the TPU's name"),
        (["tpu.sh", "--zone=z", "pod", "--", "--config=a.py"], "the TPU's name, not --zone=z"),
        (["tpu_host.sh", "install"], "launch/tpu.sh runs this"),
    ],
)
def test_bad_input_gets_one_line(launch, arguments, message):
    done = launch(*arguments, PYTHON="no python")
    assert (done.returncode, done.stdout) == (1, "")
    (line,) = done.stderr.splitlines()
    assert message in line


@pytest.mark.parametrize("script", ["gpu.sh", "slurm.sh", "tpu.sh"])
def test_help(launch, script):
    done = launch(script, "--help")
    assert done.returncode == 0
    assert done.stdout.startswith(f"usage: launch/{script} [--dry-run]")


def test_the_gpu_script_installs_once_and_becomes_the_run(launch, checkout, tmp_path):
    venv = checkout / ".venv-cuda13/bin"
    program(venv / "python", f"{RECORD}; echo $$")
    program(venv / "pip", 'echo "${@: -1}" >> installed; cp "$0" "${0%pip}ocl-jax"')
    for _ in range(2):
        process = launch("gpu.sh", "--cuda=13", *AWKWARD, how=subprocess.Popen)
        assert process.communicate()[0] == f"{process.pid}\n"  # So signals reach the run.
        assert called(tmp_path / "called") == ["cuda", *MAIN, *AWKWARD]
    assert (tmp_path / "installed").read_text() == f"{checkout}[cuda13]\n"


@pytest.mark.parametrize(("gpus", "platform"), [("", ""), ("0,1", "cuda")])
def test_each_slurm_task_gets_its_rank_and_a_reachable_coordinator(
    launch, tmp_path, gpus, platform
):
    assert launch("slurm.sh", "--", *AWKWARD, SLURM_JOB_GPUS=gpus).returncode == 0
    for rank in range(2):
        hosts = ["--coordinator=192.0.2.1:20007", "--num_processes=2", f"--process_id={rank}"]
        assert called(tmp_path / f"called{rank}") == [platform, *MAIN, *AWKWARD, *hosts]


def test_the_users_sbatch_options_override_the_defaults(launch):
    words = shlex.split(launch("slurm.sh", "--dry-run", "--no-requeue", "--", "--config=a").stdout)
    assert words.index("--requeue") < words.index("--no-requeue")


@pytest.mark.parametrize(
    ("variables", "status", "requeued"),
    [
        ({"STATUS": "143"}, 143, True),
        ({"STATUS": "143", "STATE": "COMPLETING", "SIGNAL_BATCH": "1"}, 143, False),  # scancel
        ({"STATUS": "143", "SLURM_RESTART_COUNT": "100"}, 143, False),
        ({"STATUS": "1"}, 1, False),
        ({"STATUS": "0"}, 0, False),
        ({"UNKNOWN_NODE": "1"}, 2, False),
    ],
)
def test_a_job_requeues_itself_only_after_a_warning(launch, tmp_path, variables, status, requeued):
    assert launch("slurm.sh", "--", "--config=a.py", **variables).returncode == status
    assert (tmp_path / "requeued").exists() == requeued


@needs_flock
def test_every_tpu_host_gets_the_current_code_and_whole_arguments(launch, hosts):
    program(hosts[0] / "ocl_jax/deleted.py", "")
    done = launch("tpu.sh", "pod", "--zone=z", "--", *AWKWARD)
    assert (done.returncode, done.stderr) == (0, "")
    for host in hosts:
        assert [path.name for path in (host / "ocl_jax").iterdir()] == ["main.py"]
        assert (host / "installed").read_text().endswith(".[tpu]\n")
        assert called(host / "called") == ["tpu", *MAIN, *AWKWARD, "--distributed"]


@needs_flock
@pytest.mark.parametrize(("failing", "trained"), [("INSTALL_STATUS", False), ("STATUS", True)])
def test_a_tpu_hosts_failure_is_the_scripts(launch, hosts, failing, trained):
    done = launch("tpu.sh", "pod", "--zone=z", "--", "--config=a.py", **{failing: "3"})
    assert done.returncode == 3
    assert (hosts[0] / "called").exists() == trained


@needs_flock
def test_a_tpu_run_outlives_its_connection_and_is_not_started_twice(launch, hosts):
    host, arguments = hosts[0], ["tpu.sh", "pod", "--zone=z", "--", "--config=a.py"]
    loop = "for _ in {1..2000}; do echo step; sleep 0.01; done"
    program(host / ".venv/bin/python", f"trap 'echo saved; exit 143' TERM; {loop}")
    with launch(*arguments, how=subprocess.Popen) as first:
        assert first.stdout.readline() == "step\n"
        run = int((host / "pid").read_text())
        try:
            first.stdout.close()
            os.kill(run, signal.SIGHUP)
            second = launch(*arguments)
        finally:
            os.kill(run, signal.SIGTERM)
    assert first.returncode == 143
    assert second.returncode == 1
    assert "a run is still going" in second.stderr
    wait_until(lambda: (host / "log").read_text().endswith("saved\n"))
