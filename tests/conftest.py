import contextlib
import os
from pathlib import Path

import jax
import numpy as np
import pytest

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
with contextlib.suppress(ImportError):  # `benchmarks.device` runs its tests without hypothesis
    from hypothesis import HealthCheck, settings

    checks = list(HealthCheck)
    settings.register_profile(
        "seeded", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=checks
    )
    settings.load_profile("seeded")


@pytest.fixture(params=["float32", "float64"])
def tolerance(request):
    """Run a test in both precisions. The value is the relative error that a short computation may have."""
    with jax.enable_x64(request.param == "float64"):
        yield 1e-10 if request.param == "float64" else 3e-5


@pytest.fixture(autouse=True)
def _compiler(request):
    """Compiling is most of the tests' time, so only those marked `optimised` get all machine code as users do."""
    jax.config.update("jax_disable_most_optimizations", request.node.get_closest_marker("optimised") is None)


@pytest.fixture(autouse=True, scope="module")
def _release_programs():
    """A kernel takes a memory mapping, of which a process may have only so many."""
    yield
    jax.clear_caches()


@pytest.fixture
def float32():
    with jax.enable_x64(False):
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def data_folder():
    if "JAXHMM_TEST_DATA" not in os.environ:
        pytest.skip("JAXHMM_TEST_DATA does not name the folder of public data")
    return Path(os.environ["JAXHMM_TEST_DATA"])


@pytest.fixture
def compilations():
    """A list that gains an entry whenever XLA compiles a program."""
    events = []

    def listen(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)
