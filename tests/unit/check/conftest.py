from tests.checking import check  # noqa: F401
