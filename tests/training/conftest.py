import os

import pytest

from tests.python_job import PythonJob


@pytest.fixture
def python(models, files, in_tmp_path):
    """Runs in this process, in an empty working folder."""
    os.environ.pop("PL_GLOBAL_SEED", None)
    return PythonJob(models["13b"], files)
