import pytest

import gpucache
from gpucache.transport.addresses import Address


@pytest.mark.parametrize("text", ["localhost:1", "a-b.example.:65535", "[::1]:7380", "10.0.0.1:0"])
def test_an_address_prints_as_it_was_written(text):
    assert str(Address.parse(f" {text}\n")) == text


@pytest.mark.parametrize("text", ["", ":1", "a:", "::1:7380", "a..b:1", "a:\uff11", "http://a:1"])
def test_other_text_is_refused_with_the_right_form(text):
    with pytest.raises(gpucache.ConfigError, match="HOST:PORT"):
        Address.parse(text)
