import pytest


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """A run copies the settings in its user's home, so each test has an empty one."""
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("HOME", str(folder))
    return folder
