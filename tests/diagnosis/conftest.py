import pytest


@pytest.fixture(params=["numpy", "torch"])
def frontend(request):
    return request.param
