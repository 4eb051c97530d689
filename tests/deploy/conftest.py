import pytest

from tests.deploy import image as images
from tests.deploy.api_server import ApiServer


@pytest.fixture(scope="session")
def image(tmp_path_factory):
    return images.build_image(tmp_path_factory.mktemp("image"))


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with ApiServer(tmp_path_factory.mktemp("api")) as api:
        yield api
