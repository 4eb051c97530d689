import pytest

from gpucache.base.sizes import format_size, parse_size
from gpucache.errors import ConfigError


@pytest.mark.parametrize("text", ["8G", "8gb", "8Gi", " 8 GiB ", "8192M", "8589934592"])
def test_every_spelling_of_a_unit_is_binary(text):
    assert parse_size(text) == 8 << 30


@pytest.mark.parametrize(
    ("size", "text"),
    [(0, "0 B"), (100, "100 B"), (1536, "1.5 KiB"), (10 << 30, "10 GiB"), (1 << 51, "2048 TiB")],
)
def test_a_size_reads_back_as_it_is_written(size, text):
    assert (format_size(size), parse_size(text)) == (text, size)


@pytest.mark.parametrize(
    "text", ["", "G", "-1", "1e9", "8X", "8iB", "1,5G", "9" * 99, "\x1b[2J", "8\u212a"]
)
def test_what_is_not_a_size_gets_one_line_with_an_example(text):
    with pytest.raises(ConfigError, match="like 512MiB") as raised:
        parse_size(text)
    assert str(raised.value).isprintable()


def test_a_megabyte_of_blanks_is_not_tried_at_every_split():
    with pytest.raises(ConfigError, match="not a size"):
        parse_size("8" + " " * (1 << 20) + "x")  # Trying every split would take hours.
