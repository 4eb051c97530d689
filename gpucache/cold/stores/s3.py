"""An S3 bucket, or any server that speaks its protocol, through boto3. Worker threads."""

import contextlib
import email.utils
import http.client
import io
import re
import time
from collections.abc import Iterator
from typing import Any

import boto3
import botocore.session
import urllib3
from botocore import exceptions
from botocore.config import Config

from gpucache.cold.faults import ColdFault, Trouble
from gpucache.cold.stores.interface import Listed, Listing, Read
from gpucache.cold.stores.s3_connections import Call, call_until
from gpucache.cold.stores.s3_transport import Transport
from gpucache.errors import ConfigError

_LOCATION = re.compile(r"s3://([A-Za-z0-9._-]{1,255})(?:/+(.{0,512}?))?/*")
_BY_STATUS = {
    **dict.fromkeys([401, 403], Trouble.DENIED),
    **dict.fromkeys([429, 503], Trouble.THROTTLED),
    404: Trouble.MISSING,
    416: Trouble.TRUNCATED,
    507: Trouble.FULL,
}
# S3 answers these with 400, like a malformed request.
_DENIALS = ("ExpiredToken", "InvalidToken", "TokenRefreshRequired", "AuthorizationHeaderMalformed")
_NO_CREDENTIALS = (
    exceptions.CredentialRetrievalError,
    exceptions.NoCredentialsError,
    exceptions.TokenRetrievalError,
)
_VERSIONED = (
    "the bucket keeps old versions, so flushed, erased and reclaimed packs stay in it; suspend its "
    "versioning, or expire noncurrent versions and delete markers with a lifecycle rule"
)
_CUT_SHORT = (
    exceptions.IncompleteReadError,
    exceptions.ResponseStreamingError,
    http.client.IncompleteRead,
)
_UNREACHABLE = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    urllib3.exceptions.HTTPError,
    OSError,
)


class S3:
    """The `Adapter` for a prefix in a bucket. Any number of worker threads may call it at once.

    It keeps no state but its connections, so a failed call has no effect on later ones. It never
    retries a request: the caller decides whether there is time for that.
    """

    def __init__(self, location: str, limit_bytes: int | None, endpoint: str | None) -> None:
        match = _LOCATION.fullmatch(location)
        if match is None:
            raise ConfigError(f"{location!r:.80} is not like s3://BUCKET/PREFIX")
        self.limit_bytes = limit_bytes
        self.warning: str | None = None
        self._has_asked_about_versions = False
        self._bucket, self._prefix = match[1], f"{match[2]}/" if match[2] else ""
        # With an endpoint of the operator's, boto3 addresses the bucket by path.
        config = Config(
            retries={"total_max_attempts": 1},
            parameter_validation=False,  # The parameters are ours, and checking them takes time.
            # The signature has the body's SHA-256, and some servers refuse the newer checksums.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        try:
            core = botocore.session.get_session()
            session = boto3.Session(botocore_session=core)
            self._client = session.client("s3", endpoint_url=endpoint, config=config)
            transport = Transport(core, self._client.meta.endpoint_url)
            if session.get_credentials() is None:
                raise ConfigError(
                    f"there are no AWS credentials for {location}; set AWS_ACCESS_KEY_ID and "
                    "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
                )
        except (exceptions.BotoCoreError, ValueError) as error:
            raise ConfigError(f"cannot use {location}: {error}") from None
        self._client.meta.events.register("before-send.s3", transport.send)  # type: ignore[arg-type]
        for call in ("GetObject", "HeadObject"):
            self._client.meta.events.register(f"before-parse.s3.{call}", _keep_only_the_length)

    def put(self, path: str, data: bytes | memoryview, until: float) -> None:
        with _call(path, until):
            body: Any = _Body(memoryview(data))
            answer = self._client.put_object(
                Bucket=self._bucket, Key=self._prefix + path, Body=body
            )
        self.warning = _VERSIONED if answer.get("VersionId", "null") != "null" else None

    def size(self, path: str, until: float) -> int:
        with _call(path, until):
            answer = self._client.head_object(Bucket=self._bucket, Key=self._prefix + path)
            return answer["ContentLength"]

    def get(self, path: str, most_bytes: int, until: float) -> bytes:
        with self._fetched(path, until) as (size_bytes, read):
            if size_bytes > most_bytes:
                raise ColdFault(Trouble.CORRUPT, f"{path} is over {most_bytes} bytes")
            read(data := bytearray(size_bytes))
            return bytes(data)

    @contextlib.contextmanager
    def read(self, path: str, start: int, stop: int, until: float) -> Iterator[Read]:
        with self._fetched(path, until, Range=f"bytes={start}-{stop - 1}") as (size_bytes, read):
            if size_bytes > stop - start:
                raise ColdFault(Trouble.FAILED, "the store does not honour ranges")
            yield read

    def delete(self, path: str, until: float) -> None:
        try:
            with _call(path, until):
                self._client.delete_object(Bucket=self._bucket, Key=self._prefix + path)
        except ColdFault as fault:
            if fault.trouble is not Trouble.MISSING:  # S3 never answers that, but GCS does.
                raise

    def list(self, folder: str, until: float) -> Listing:
        prefix, listing = f"{self._prefix}{folder}/", None
        paginator = self._client.get_paginator("list_objects_v2")
        with _call(folder, until):
            for page in paginator.paginate(Bucket=self._bucket, Prefix=prefix):
                date = page["ResponseMetadata"]["HTTPHeaders"]["date"]
                listing = listing or Listing(
                    {}, email.utils.parsedate_to_datetime(date).timestamp()
                )
                for each in page.get("Contents", ()):
                    listed = Listed(each["Size"], each["LastModified"].timestamp())
                    listing.objects[each["Key"].removeprefix(prefix)] = listed
                _check(until)
            assert listing is not None
        if not self._has_asked_about_versions:
            self._has_asked_about_versions = True
            # This needs a permission of its own. Without that, the answer to a put tells.
            with contextlib.suppress(ColdFault), _call(folder, min(until, time.monotonic() + 2)):
                if (
                    self._client.get_bucket_versioning(Bucket=self._bucket).get("Status")
                    == "Enabled"
                ):
                    self.warning = _VERSIONED
        return listing

    @contextlib.contextmanager
    def _fetched(self, path: str, until: float, **options: Any) -> Iterator[tuple[int, Read]]:
        with _call(path, until) as call:
            key = self._prefix + path
            answer = self._client.get_object(Bucket=self._bucket, Key=key, **options)

            def read(buffer: bytearray | memoryview) -> None:
                if call.read_into(buffer) < len(buffer):
                    raise ColdFault(Trouble.TRUNCATED, f"{path} ends early")

            with contextlib.closing(answer["Body"]):
                yield answer["ContentLength"], read


class _Body(io.RawIOBase):
    """A request body that reads from a memoryview.

    boto3 refuses a memoryview, and turning a whole pack into bytes would hold the GIL for the copy.
    """

    def __init__(self, data: memoryview) -> None:
        self._data = data
        self._at = 0

    def read(self, size: int = -1) -> bytes:
        piece = bytes(self._data[self._at : None if size < 0 else self._at + size])
        self._at += len(piece)
        return piece

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, len(self._data))[whence]
        return self._at

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


def _keep_only_the_length(response_dict: dict[str, Any], **_: object) -> None:
    """Drop the unused headers, since parsing them takes a fifth of a request's time."""
    if response_dict["status_code"] < http.HTTPStatus.MULTIPLE_CHOICES:
        length = response_dict["headers"].get("content-length")
        response_dict["headers"] = {"Content-Length": length} if length else {}


def _check(until: float) -> None:
    if time.monotonic() >= until:
        raise ColdFault(Trouble.TIMEOUT, "the object store is too slow")


@contextlib.contextmanager
def _call(path: str, until: float) -> Iterator[Call]:
    """Run a call under its deadline, and turn whatever it raises into a ColdFault."""
    _check(until)
    try:
        with call_until(until) as call:
            yield call
    except Exception as error:  # boto3's parser can raise any exception on a damaged response.
        _check(until)
        if isinstance(error, ColdFault):
            raise
        raise ColdFault(_trouble(error), f"{path}: {str(error)[:200]!r}") from None


def _trouble(error: Exception) -> Trouble:
    if isinstance(error, exceptions.ClientError):
        if (code := error.response.get("Error", {}).get("Code")) == "NoSuchBucket":
            return Trouble.FAILED
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        # The answer to a HEAD has no code, and nothing but its credentials can be malformed.
        if code in _DENIALS or (status, error.operation_name) == (400, "HeadObject"):
            return Trouble.DENIED
        return _BY_STATUS.get(status, Trouble.FAILED)
    if isinstance(error, _NO_CREDENTIALS):
        return Trouble.DENIED
    if isinstance(error, _CUT_SHORT):
        return Trouble.TRUNCATED
    return Trouble.UNREACHABLE if isinstance(error, _UNREACHABLE) else Trouble.FAILED
