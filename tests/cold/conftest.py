import contextlib
import os
import shutil
from unittest import mock

import pytest

from tests.cold import s3_server
from tests.cold.faulty_proxy import FaultyProxy
from tests.cold.rig import Place


@contextlib.contextmanager
def _own_aws_environment():
    with mock.patch.dict(os.environ):
        s3_server.use_own_credentials(os.environ)
        yield


@pytest.fixture(scope="module", autouse=True)
def _no_outside_credentials():
    with _own_aws_environment():
        yield


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    if shutil.which("minio") is None:
        pytest.skip(s3_server.HOW_TO_GET)
    with _own_aws_environment():
        server = s3_server.S3Server(tmp_path_factory.mktemp("minio"))
    with server:
        yield server


@pytest.fixture
def directory(tmp_path):
    with Place(tmp_path, tmp_path / "cold") as place:
        yield place


@pytest.fixture
def bucket(s3, tmp_path):
    with (
        FaultyProxy(s3.port) as proxy,
        Place(tmp_path, s3.new_location(), s3.endpoint, proxy) as place,
    ):
        yield place


@pytest.fixture(params=["directory", "bucket"])
def place(request):
    return request.getfixturevalue(request.param)
