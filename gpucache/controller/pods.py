"""Reads what the controller needs of the members' pods, and annotates them. Controller's thread."""

from dataclasses import dataclass

import lightkube
from lightkube.resources.core_v1 import Pod

# The chart's DaemonSet uses the same names.
_FLEET_LABEL = "gpucache/member-of"
_CERTIFICATE, _CA = "gpucache/certificate", "gpucache/ca"
_KEY_CONTAINER, _SERVER_CONTAINER = "make-key", "server"


@dataclass(frozen=True, slots=True)
class MemberPod:
    """A member's pod on a node. The node's name is the member's.

    `public_key` is what the pod's first step reported, and `certificate` and `ca` are what the
    controller answered. Each is PEM, or empty.
    """

    name: str
    uid: str
    node: str
    host: str
    is_running: bool
    is_ready: bool
    public_key: bytes
    certificate: bytes
    ca: bytes


def list_pods(client: lightkube.Client, fleet: str) -> list[MemberPod]:
    """List the fleet's pods, but for those that have no node yet or are being deleted."""
    found = map(_member_pod, client.list(Pod, labels={_FLEET_LABEL: fleet}))
    return [each for each in found if each is not None]


def give_certificate(
    client: lightkube.Client, pod: MemberPod, certificate: bytes, ca: bytes
) -> None:
    """The pod sees the annotations as files. The uid keeps them from a later pod of its name."""
    annotations = {_CERTIFICATE: certificate.decode(), _CA: ca.decode()}
    client.patch(Pod, pod.name, {"metadata": {"uid": pod.uid, "annotations": annotations}})


def _member_pod(pod: Pod) -> MemberPod | None:
    metadata, spec, status = pod.metadata, pod.spec, pod.status
    if not (metadata and spec and spec.nodeName and status and status.hostIP):
        return None
    if metadata.deletionTimestamp:
        return None
    containers = (*(status.initContainerStatuses or ()), *(status.containerStatuses or ()))
    states = {each.name: each.state for each in containers}
    server, key_step = states.get(_SERVER_CONTAINER), states.get(_KEY_CONTAINER)
    ended = key_step.terminated if key_step else None
    conditions = {each.type: each.status for each in status.conditions or ()}
    annotations = metadata.annotations or {}
    return MemberPod(
        name=metadata.name or "",
        uid=metadata.uid or "",
        node=spec.nodeName,
        host=status.hostIP,
        is_running=bool(server and server.running),
        is_ready=conditions.get("Ready") == "True",
        public_key=(ended.message or "").encode() if ended and ended.exitCode == 0 else b"",
        certificate=annotations.get(_CERTIFICATE, "").encode(),
        ca=annotations.get(_CA, "").encode(),
    )
