import logging
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

# Set before JAX is imported, and inherited by the processes that tests start.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"

# A shell starts a background job with Ctrl-C ignored, and a run respects that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.register_profile("thorough", settings.get_profile("quick"), derandomize=False, max_examples=2000)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("cluster") and not os.environ.get("ELASTIC_FSM_ISOLATED"):
        pytest.skip("it needs a network of its own: run `make test-clusters`")


@pytest.fixture(autouse=True)
def restore_logging():
    """A command that a test runs in this process sets up logging for good."""
    logger = logging.getLogger("elastic_fsm")
    handlers, level = logger.handlers.copy(), logger.level
    yield
    logger.handlers = handlers
    logger.setLevel(level)
