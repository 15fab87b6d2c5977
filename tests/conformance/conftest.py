import pytest


@pytest.fixture(scope="session")
def timm(torch):
    return pytest.importorskip("timm", reason="needs timm to compare with")
