"""A real S3 server on loopback, for tests and benchmarks."""

import contextlib
import http.client
import os
import secrets
import socket
import subprocess
import time

import boto3

HOW_TO_GET = "no minio on PATH: install conda-forge's minio-server"
_USER, _SECRET = "gpucache-test", "gpucache-test-secret"
# With these, boto3 looks for credentials nowhere else, and goes through no proxy.
_ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": _USER,
    "AWS_SECRET_ACCESS_KEY": _SECRET,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "no_proxy": "127.0.0.1",
}
_UNWANTED = ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3")


def use_own_credentials(environment):
    for name in _UNWANTED:
        environment.pop(name, None)
    environment.update(_ENVIRONMENT)


class S3Server(contextlib.ExitStack):
    """Call `use_own_credentials` first."""

    def __init__(self, home):
        super().__init__()
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.endpoint = f"http://127.0.0.1:{self.port}"
        own = {"MINIO_ROOT_USER": _USER, "MINIO_ROOT_PASSWORD": _SECRET, "HOME": str(home)}
        own |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
        command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{self.port}"]
        self._process = subprocess.Popen(
            [*command, home / "data"], env=os.environ | own, stdout=subprocess.DEVNULL
        )
        self.enter_context(self._process)
        self.callback(self._process.kill)
        self.pid = self._process.pid
        try:
            self._await_health()
            self.client = boto3.Session().client("s3", endpoint_url=self.endpoint)
            self.client.create_bucket(Bucket="cold")
        except BaseException:
            self.close()
            raise

    def new_location(self):
        return f"s3://cold/{secrets.token_hex(8)}"

    def _await_health(self):
        give_up_at = time.monotonic() + 120
        while self._process.poll() is None and time.monotonic() < give_up_at:
            connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)
            with contextlib.suppress(OSError), contextlib.closing(connection):
                connection.request("GET", "/minio/health/cluster")
                if connection.getresponse().status == 200:
                    return
            time.sleep(0.05)
        raise RuntimeError("minio did not start")
