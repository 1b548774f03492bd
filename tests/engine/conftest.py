import pytest

from tests.engine.harness import assert_holds_nothing, load


@pytest.fixture(params=[False, True], ids=["in-order", "ahead"])
def runs_ahead(request):
    """A CPU reads each step before it launches the next. A GPU runs one ahead."""
    return request.param


@pytest.fixture
def model(runs_ahead):
    with load(runs_ahead=runs_ahead) as loaded:
        yield loaded
        assert_holds_nothing(loaded)
