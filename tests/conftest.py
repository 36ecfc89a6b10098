import atexit
import os
import shutil
import socket
import tempfile

import jax
import pytest
from hypothesis import settings
from matplotlib import pyplot

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("seeded")

# Most of the suite's time is compilation. Workers and subprocesses inherit these settings.
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, os.environ["JAX_COMPILATION_CACHE_DIR"], ignore_errors=True)
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=1"
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Its idle threads spin on the other worker's core.
jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)

# Tolerances assume float64; tests of float32 ask for it with the `float32` fixture.
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 2)


@pytest.fixture
def float32():
    with jax.enable_x64(False):
        yield


@pytest.fixture
def fast_compilation():
    """Skip LLVM's optimisations, for tests whose time goes to compiling programs on tiny inputs."""
    previous = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", previous)


@pytest.fixture
def unused_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture(autouse=True)
def _closed_figures():
    yield
    pyplot.close("all")
