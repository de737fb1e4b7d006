import pytest

from harness.load.process import reserve_sockets
from tests.command_line import finish, start
from tests.fake_server import FakeServer


@pytest.fixture
def server():
    reserve_sockets(0)
    fake = FakeServer()
    yield fake
    fake.close()


@pytest.fixture
def kvgauge(tmp_path):
    return lambda line, **options: finish(start(line, tmp_path, **options))


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KVGAUGE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
