from tests.engine.conftest import quick_collections  # noqa: F401
