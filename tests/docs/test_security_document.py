import re

from gpucache.security.state_directory import State
from gpucache.server.access import reload
from tests.support.certificates import round_trip
from tests.support.manual import snippets, text_of
from tests.support.servers import status

MANUAL = text_of("docs/security.md")


def test_the_manual_s_commands_run_against_its_config(reader, start_server):
    [config] = snippets("docs/security.md#the-acl", "toml")
    server = start_server(config=config.text, state_dir=State.default().path)
    reader.follow("docs/security.md")
    server.close()
    server = start_server(config=config.text, state_dir=server.state_dir)
    round_trip(server.address, server.state_dir / "credentials" / "chat-engine.pem")
    security = status(server)["security"]
    assert security["revocations"] == 1
    assert all(f"| `{key}` |" in MANUAL for key in security)


def test_the_manual_names_what_a_reload_changes():
    reloading = MANUAL.partition("## Reloading")[2].partition("take effect")[0]
    assert re.findall(r"`\[?(\w+)", reloading) == list(reload.RELOADABLE)
