import dataclasses
import inspect

import gpucache
from tests.support.manual import text_of

TEXT = text_of("docs/client.md")


def test_the_examples_run_against_the_local_server(reader):
    reader.serve()
    reader.follow("docs/client.md#a-first-example")
    reader.follow("docs/client.md#in-an-asyncio-program")
    reader.follow("docs/client.md#watching-a-server")
    reader.follow("docs/client.md#keeping-expiring-and-erasing")
    reader.follow("docs/client.md#packing")
    reader.follow("docs/client.md#an-engines-pages")
    assert reader.names["kv_tensors"][31][1, 9].tobytes() == bytes([2]) * (16 * 8 * 128 * 2)


def test_every_error_class_is_explained():
    errors = [name for name in gpucache.__all__ if name != "Error" and _is_error(name)]
    assert errors
    assert [name for name in errors if f"`{name}`" not in TEXT] == []


def test_every_argument_of_connect_and_every_field_of_the_stats_is_explained():
    fields = [field.name for field in dataclasses.fields(gpucache.ClientIoStats)]
    names = [*inspect.signature(gpucache.connect).parameters, *fields]
    assert [name for name in names if f"`{name}`" not in TEXT] == []


def _is_error(name):
    value = getattr(gpucache, name)
    return isinstance(value, type) and issubclass(value, gpucache.Error)
