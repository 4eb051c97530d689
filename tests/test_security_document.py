import re
import shlex
from pathlib import Path

from gpucache.cli.main import main
from gpucache.server import access, audit, door
from tests.support.certificates import round_trip
from tests.support.servers import status

MANUAL = (Path(__file__).parents[1] / "docs" / "security.md").read_text()


def blocks(language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", MANUAL, re.DOTALL))


def test_the_manual_s_commands_run_against_its_config(start_server, tmp_path):
    server = start_server(config=blocks("toml"), state_dir=tmp_path / "default-state")
    for line in blocks("sh").splitlines():
        program, *words = shlex.split(line, comments=True)
        assert (program, main(words)) == ("gpucache", 0), line
    server.close()
    server = start_server(config=blocks("toml"), state_dir=server.state_dir)
    round_trip(server.address, server.state_dir / "credentials" / "chat-engine.pem")
    security = status(server)["security"]
    assert security["revocations"] == 1
    assert all(f"| `{key}` |" in MANUAL for key in security)


def test_the_manual_s_limits_are_the_code_s():
    text = " ".join(MANUAL.split())
    for words in (
        f"{door.AUTHENTICATE_S:g} seconds to authenticate. At most {door.MAX_STRANGERS:,} may",
        f"takes {audit.MAX_OF_ONE_EVENT} records of an event, and {audit.MAX_OF_ONE_SUBJECT} of",
        f"at {audit.ROTATE_AT_BYTES >> 20} MiB",
    ):
        assert words in text
    reloading = text.partition("## Reloading")[2].partition("take effect")[0]
    assert re.findall(r"`\[?(\w+)", reloading) == list(access.RELOADABLE)
