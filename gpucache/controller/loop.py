"""The controller's rounds. Main thread."""

import contextlib
import json
import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpucache.client.control_plane import ControlPlane, ask_shards
from gpucache.controller.issuer import ClientSecret, Issuer, make_cold_key
from gpucache.controller.pods import MemberPod, list_pods
from gpucache.controller.policy import MembershipPolicy
from gpucache.errors import Error, Unavailable
from gpucache.membership.kubernetes import KubernetesDirectory
from gpucache.membership.kubernetes_api import explained
from gpucache.membership.snapshot import Member, Snapshot, check_name
from gpucache.transport.addresses import Address
from gpucache.transport.wire import messages

_PAUSE_S = 2.0

log = logging.getLogger("gpucache.controller")


@dataclass(frozen=True, slots=True)
class ControllerSettings:
    """`url` names the snapshot. The controller keeps its own credentials in `credentials`."""

    url: str
    port: int
    grace_s: float
    credentials: Path
    clients: Sequence[ClientSecret]
    has_outside_ca: bool


class Controller:
    """Keeps one fleet in step with its pods. Only the main thread calls it.

    A step that fails is logged once, and is tried again in every round. Every write is a
    compare-and-swap or may be repeated, so a controller may die at any moment, and two at once do
    no harm. The fleet serves without one.
    """

    def __init__(self, settings: ControllerSettings) -> None:
        self._settings = settings
        self._directory = KubernetesDirectory(settings.url)
        self._plane = ControlPlane(settings.url, settings.credentials)
        self._policy = MembershipPolicy(settings.grace_s)
        self._troubles: set[str] = set()
        self._logged: set[str] = set()

    def run(self) -> None:
        log.info("controlling %s", self._directory.location)
        while True:
            self.run_round()
            time.sleep(_PAUSE_S)

    def run_round(self) -> None:
        self._logged, self._troubles = self._troubles, set()
        with self._step("listing the pods"):
            pods = self._list_pods()
            with self._step("issuing certificates"):
                self._issue(pods)
            with self._step("changing the fleet"):
                self._change_fleet(pods)

    def _list_pods(self) -> list[MemberPod]:
        with self._directory.api.client() as client:
            pods = list_pods(client, self._directory.name)
        usable = []
        for pod in pods:
            with self._step(f"naming the member on {pod.node}"):
                check_name(pod.node)
                usable.append(pod)
        return usable

    def _issue(self, pods: Sequence[MemberPod]) -> None:
        settings, fleet = self._settings, self._directory.name
        with self._directory.api.client() as client:
            make_cold_key(client, f"{fleet}-cold-key")
            issuer = Issuer(client, f"{fleet}-ca", may_make_ca=not settings.has_outside_ca)
            issuer.keep_own(settings.credentials)
            for secret in settings.clients:
                with self._step(f"issuing {secret.identity}"), explained():
                    issuer.keep_client(secret)
            for pod in pods:
                with self._step(f"issuing the member {pod.node}"), explained():
                    issuer.keep_member(pod)

    def _change_fleet(self, pods: Sequence[MemberPod]) -> None:
        if not pods:
            raise Unavailable("no member's pod is on a node; check members.nodeSelector and taints")
        current = self._directory.read()
        present, known_epoch = self._find_present(current, pods)
        if (members := self._policy.next_members(current, present, time.monotonic())) is None:
            return
        # If the snapshot was lost, the shards would ignore an epoch that they have seen already.
        epoch = (current.epoch if current else known_epoch) + 1
        change = self._plane.apply_membership(members, epoch=epoch)
        before = {each.name for each in (current.shards if current else ())}
        log.info(
            "epoch %d has %d members; added: %s; removed: %s",
            change.after.epoch,
            len(members),
            ", ".join(sorted(present.keys() - before)) or "none",
            ", ".join(sorted(before - present.keys())) or "none",
        )

    def _find_present(
        self, current: Snapshot | None, pods: Sequence[MemberPod]
    ) -> tuple[dict[str, str], int]:
        """Return the running servers' addresses by name, and the newest epoch that any reported.

        A listed member whose pod is ready is taken to run. The others are asked, since a pod is
        also not ready while its server drains or has no snapshot, or its kubelet is cut off.
        """
        listed = {each.name: each.address for each in (current.shards if current else ())}
        present, doubtful, epoch = {}, {}, 0
        for pod in (each for each in pods if each.is_running):
            member = Member(pod.node, str(Address(pod.host, self._settings.port)))
            if pod.is_ready and listed.get(member.name) == member.address:
                present[member.name] = member.address
            else:
                doubtful[member.name] = member
        calls = [(member, messages.Status()) for member in doubtful.values()]
        for name, answer in ask_shards(calls, self._directory, self._settings.credentials).items():
            with self._step(f"reaching {name}"):
                epoch = max(epoch, _epoch_reported(name, answer))
                present[name] = doubtful[name].address
        return present, epoch

    @contextlib.contextmanager
    def _step(self, doing: str) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self._troubles.add(trouble := f"{doing} failed: {error}")
            if trouble not in self._logged:
                log.warning("%s", trouble)


def _epoch_reported(name: str, answer: messages.Report | Error) -> int:
    if isinstance(answer, Error):
        raise answer
    # Only these keys are read, since during an upgrade the rest is another release's.
    membership = json.loads(answer.json).get("membership") or {}
    if membership.get("name") != name:  # A lost node's address may be given again.
        raise Unavailable("another server has its address")
    return int(membership["epoch"])
