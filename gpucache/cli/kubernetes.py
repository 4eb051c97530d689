"""`gpucache kubernetes`: the commands that the Helm chart's pods run. Main thread."""

import argparse
import contextlib
import logging
import re
import signal

from gpucache.base import argtypes
from gpucache.controller import member_key
from gpucache.errors import ConfigError
from gpucache.membership.opening import open_directory
from gpucache.security.state_directory import check_identity
from gpucache.server import logs

MAX_GRACE_S = 86400
_CLIENT = re.compile(r"([^=]*)=([a-z0-9-]{1,63})/([a-z0-9][a-z0-9.-]{0,252})")


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    for name, summary, configure_action in (
        ("control", "keep a fleet in step with its pods, and issue its certificates", _control),
        ("make-key", "make a member's key, and report its public half", _make_key),
        ("await-certificate", "wait until the controller has certified that key", _await),
    ):
        configure_action(actions.add_parser(name, help=summary, description=summary))


def run(options: argparse.Namespace) -> None:
    options.act(options)


def _control(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(act=_run_controller)
    add = parser.add_argument
    add("url", metavar="URL", help="the fleet's snapshot: kubernetes://NAMESPACE/NAME")
    add("--port", type=argtypes.count(1, 65535), default=7380, help="the members'; default: 7380")
    add(
        "--grace",
        type=argtypes.count(0, MAX_GRACE_S),
        default=300,
        metavar="SECONDS",
        help="how long a member may be absent before it is removed; default: 300",
    )
    add(
        "--client",
        action="append",
        default=[],
        metavar="IDENTITY=NAMESPACE/SECRET",
        help="keep that identity's credentials in that Secret; may be repeated",
    )
    add("--outside-ca", action="store_true", help="never make the Secret NAME-ca, but wait for it")
    add(
        "--credentials",
        type=argtypes.path,
        required=True,
        metavar="DIR",
        help="where it keeps the credentials that it issues to itself",
    )


def _make_key(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(act=lambda to: member_key.make_key(to.directory, to.issued, to.report))
    for name, metavar, meaning in (
        ("directory", "DIR", "becomes the server's credentials"),
        ("issued", "ISSUED", "the directory in which tls.crt and ca.crt will appear"),
        ("report", "FILE", "gets the public key"),
    ):
        parser.add_argument(name, type=argtypes.path, metavar=metavar, help=meaning)


def _await(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(act=lambda on: member_key.await_certificate(on.directory, on.timeout))
    add = parser.add_argument
    add("directory", type=argtypes.path, metavar="DIR", help="as given to make-key")
    add(
        "--timeout",
        type=argtypes.count(0, 3600),
        default=120,
        metavar="SECONDS",
        help="default: 120",
    )


def _run_controller(options: argparse.Namespace) -> None:
    if not options.url.startswith("kubernetes://"):
        raise ConfigError(f"give kubernetes://NAMESPACE/NAME, not {options.url!r:.80}")
    open_directory(options.url)  # This says what to install, where the imports below would fail.
    from gpucache.controller.issuer import ClientSecret
    from gpucache.controller.loop import Controller, ControllerSettings

    settings = ControllerSettings(
        url=options.url,
        port=options.port,
        grace_s=options.grace,
        credentials=options.credentials,
        clients=[ClientSecret(*_parse_client(each)) for each in options.client],
        has_outside_ca=options.outside_ca,
    )
    logs.start(logs.LogFormat.JSON)
    # The controller reports a shard that is down once, where the client would in every round.
    logging.getLogger("gpucache").setLevel(logging.ERROR)
    logging.getLogger("gpucache.controller").setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        Controller(settings).run()


def _parse_client(text: str) -> tuple[str, ...]:
    if not (parts := _CLIENT.fullmatch(text)):
        raise ConfigError(f"--client takes IDENTITY=NAMESPACE/SECRET, not {text!r:.80}")
    check_identity(parts[1])
    return parts.groups()
