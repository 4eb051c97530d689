"""Picks the object store that a location names. Any thread."""

from gpucache.cold.stores.interface import Adapter


def open_adapter(location: str, limit_bytes: int | None, endpoint: str | None) -> Adapter:
    # The adapters are imported here, because boto3 is slow to import and only S3 needs it.
    if location.startswith("s3://"):
        from gpucache.cold.stores.s3 import S3

        return S3(location, limit_bytes, endpoint)
    from gpucache.cold.stores.directory import Directory

    return Directory(location, limit_bytes)
