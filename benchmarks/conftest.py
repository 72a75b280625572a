"""The tests keep their caches in a scratch folder, and so do these."""

import tests.conftest  # noqa: F401
