import pytest
from hypothesis import HealthCheck, settings

from tilemma.isa.registry import INSTRUCTION_SETS, available_isas, use_isa

# An example that compiles a kernel is slow, and `isa` holds no state that one example could leave for the next.
settings.register_profile(
    "tilemma",
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("tilemma")


@pytest.fixture(params=list(INSTRUCTION_SETS))
def isa(request):
    """The name of each instruction set in turn, in use for the length of the test."""
    if request.param not in available_isas():
        pytest.skip(f"this CPU cannot run {request.param}")
    with use_isa(request.param):
        yield request.param
