import pytest

from tests.python_job import PythonJob


@pytest.fixture
def python(models, files, tmp_path, monkeypatch):
    """Runs in this process, in an empty working folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)
    return PythonJob(models["13b"], files)
