import gc
import importlib.metadata
import logging
import os

import pytest

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["NO_GCE_CHECK"] = "true"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Each command would compile the package again.
# Tracing makes millions of objects, and splitting a program up only pays on idle cores.
gc.set_threshold(100_000, 20, 100)
os.environ["XLA_FLAGS"] = "--xla_cpu_parallel_codegen_split_count=1"
if importlib.metadata.version("jaxlib").startswith("0.10."):
    # Halves the time to compile. Later versions abort on this flag.
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"


def pytest_configure():
    import jax

    # Compilation takes most of the tests' time. Commands that they start are not affected.
    jax.config.update("jax_disable_most_optimizations", True)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    jax.config.update("jax_num_cpu_devices", 4)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file stays on one worker, and so do all files that share `support.trial`'s methods.

    Those go first, and then the files that start commands, so that both workers end together.
    """
    ranks = {}
    for item in items:
        names = vars(getattr(item, "module", None) or pytest).keys()
        trains = {"trial", "history", "begun"} & names
        item.add_marker(pytest.mark.xdist_group("trials" if trains else str(item.path.stem)))
        ranks[item] = (not trains, "subprocess" not in names)
    items.sort(key=ranks.get)


@pytest.fixture(scope="session", autouse=True)
def _runs_use_one_device():
    import jax

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ocl_jax.training.devices._local_devices", lambda: jax.devices()[:1])
        yield


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OCL_JAX_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _own_logger():
    """A command that is called in this process sets our logger up, which must not outlast it."""
    logger = logging.getLogger("ocl_jax")
    logger.handlers, logger.propagate = [], True
    logger.setLevel(logging.NOTSET)
