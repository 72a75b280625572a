from tests.scoring import score  # noqa: F401
