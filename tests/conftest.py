import gc
import importlib.metadata
import logging
import os
import socket
from unittest import mock

import pytest

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["NO_GCE_CHECK"] = "true"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Idle threads would spin on the other worker's core.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Each command would compile the package again.
# Tracing makes millions of objects, and splitting a program up only pays on idle cores.
gc.set_threshold(100_000, 20, 100)
os.environ["XLA_FLAGS"] = "--xla_cpu_parallel_codegen_split_count=1"
if importlib.metadata.version("jaxlib").startswith("0.10."):
    # Halves the time to compile. Later versions abort on this flag.
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"


def pytest_configure():
    from ocl_jax._heap import keep_freed_memory

    keep_freed_memory()  # As the commands do. It must come before JAX starts its threads.
    import jax

    # Compilation takes most of the tests' time. Commands that they start are not affected.
    jax.config.update("jax_disable_most_optimizations", True)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    jax.config.update("jax_num_cpu_devices", 4)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file stays on one worker. So do the tests that share `support.trial`'s trained methods:
    those of the online methods on one, and those of the offline methods on one.

    They go first, and then the files that start commands, so that both workers end together.
    """
    ranks = {}
    for item in items:
        names = vars(getattr(item, "module", None) or pytest).keys()
        trains = {"trial", "history", "begun"} & names
        protocol = "offline" if item.path.parent.name == "offline" else "online"
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(protocol if trains else str(item.path.stem)))
        ranks[item] = (not trains, "subprocess" not in names)
    items.sort(key=ranks.get)


@pytest.fixture(scope="session", autouse=True)
def _programs_are_compiled_once(tmp_path_factory, worker_id):
    """Many tests trace equal programs. The workers share a cache that starts empty."""
    import jax

    own = tmp_path_factory.getbasetemp()
    folder = (own if worker_id == "master" else own.parent) / "xla"
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(scope="session", autouse=True)
def _runs_use_one_device():
    import jax

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ocl_jax.training.devices._local_devices", lambda: jax.devices()[:1])
        yield


@pytest.fixture(scope="session", autouse=True)
def _loopback_only():
    """A test that would download something fails before it looks the host up."""
    look_up = socket.getaddrinfo

    def guarded(host, *args, **kwargs):
        if host not in (None, "localhost", "127.0.0.1", "::1"):
            pytest.fail(f"a test tried to reach {host}")
        return look_up(host, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", guarded)
        yield


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OCL_JAX_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def plots():
    """Drawing would double the time of a short run. Returns the functions, for their own tests."""
    from ocl_jax.reporting import run_plots

    real = {name: getattr(run_plots, name) for name in ("save_accuracy", "save_confusion")}
    with pytest.MonkeyPatch.context() as patch:
        for name in real:
            patch.setattr(run_plots, name, lambda results, path: path.touch())
        yield real


@pytest.fixture
def own_code(monkeypatch, tmp_path):
    """Commands run in this process and in an empty folder, with a quick backbone registered."""
    from ocl_jax import cli
    from ocl_jax.configuration import registry
    from tests.support import Mlp

    monkeypatch.setattr(cli.process, "prepare", lambda: None)
    monkeypatch.setattr(registry, "_entries", {})
    monkeypatch.chdir(tmp_path)
    registry.register("quick")(Mlp)


@pytest.fixture(autouse=True)
def _own_families():
    """A registered family takes over weights that later tests expect ours to read, or to refuse."""
    from ocl_jax.models.pretrained.weights import FAMILIES

    with mock.patch.dict(FAMILIES):
        yield


@pytest.fixture(autouse=True)
def _own_logger():
    """A command that is called in this process sets our logger up, which must not outlast it."""
    logger = logging.getLogger("ocl_jax")
    logger.handlers, logger.propagate = [], True
    logger.setLevel(logging.NOTSET)
