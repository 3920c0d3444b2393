"""Which cases of a test run by default."""

import os

import pytest

RUNS_ALL = bool(os.environ.get("LIT_SFT_TEST_ALL"))
# For an entire test, as `spare` is for one case
spare_test = pytest.mark.skipif(
    not RUNS_ALL, reason="a further combination: set LIT_SFT_TEST_ALL=1"
)


def spare(*values, **options):
    """A combination whose parts other cases cover. Left out to keep the suite short."""
    return pytest.param(*values, marks=spare_test, **options)
