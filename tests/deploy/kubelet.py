"""Stands in for the kubelets of nodes, each of which is a loopback address.

It runs a pod's containers as processes in the image, with the pod's user, variables and volumes,
and reports their states. It has no cgroups, capabilities or network of a pod's own.
"""

import base64
import contextlib
import datetime
import re
import secrets
import subprocess
import threading
import traceback

import httpx2

GPU = {"nvidia.com/gpu.present": "true"}
_POLL_S = 0.5


def _now():
    return datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _publish(directory, files):
    """Replaces a volume's files at once, by swapping one link."""
    data = directory / "..data"
    if data.exists() and {each.name: each.read_bytes() for each in data.iterdir()} == files:
        return
    (new := directory / f"..{secrets.token_hex(4)}").mkdir(parents=True)
    for name, content in files.items():
        (new / name).write_bytes(content)
    (directory / "..next").symlink_to(new.name)
    (directory / "..next").replace(data)
    for name in files:
        if not (directory / name).is_symlink():
            (directory / name).symlink_to(f"..data/{name}")


class Pod:
    """One pod on its node. Each call of `sync` takes it a step further."""

    def __init__(self, api, image, node, host, described):
        self.described = described
        self.name, self.spec = described["metadata"]["name"], described["spec"]
        self.namespace = described["metadata"]["namespace"]
        self.path = f"/api/v1/namespaces/{self.namespace}/pods/{self.name}"
        self.home = node / "pods" / described["metadata"]["uid"]
        self.home.mkdir(parents=True)
        self.log, self.process, self.starts = self.home / "log", None, 0
        self._api, self._image, self._node, self._host = api, image, node, host
        self._steps = list(self.spec.get("initContainers", []))
        self._finished, self._reported, self._is_stopping = [], None, False
        self._token = api.token_of(self.namespace, self.spec["serviceAccountName"])

    def sync(self):
        if self.described["metadata"].get("deletionTimestamp"):
            return self._stop()
        if not all(map(self._fill, self.spec["volumes"])):
            return None
        if self.process and self.process.poll() is not None:
            if self._steps and self.process.returncode == 0:
                ended = {"exitCode": 0, "message": (self.home / "message").read_text()}
                self._finished.append(self._status_of(self._steps.pop(0), {"terminated": ended}))
            self.process = None
        if self.process is None:
            container = (self._steps or self.spec["containers"])[0]
            self.starts += not self._steps
            self._started_at = _now()
            with self.log.open("a") as log:
                words = self.command(container["command"], container)
                self.process = subprocess.Popen(words, stdout=log, stderr=log)
        return self._report()

    def command(self, words, container=None):
        container = container or self.spec["containers"][0]
        variables = {
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
            "KUBERNETES_SERVICE_PORT": str(self._api.port),
        }

        def expanded(text):
            return re.sub(r"\$\((\w+)\)", lambda name: variables.get(name[1], name[0]), text)

        for each in container.get("env", []):
            value = each["value"] if "value" in each else self._field(each["valueFrom"])
            variables[each["name"]] = expanded(value)
        rights = self.spec["securityContext"] | container.get("securityContext", {})
        volumes = {each["name"]: each for each in self.spec["volumes"]}
        mounts = [
            (self._directory(volumes[each["name"]]), each["mountPath"], each.get("readOnly", False))
            for each in container["volumeMounts"]
        ]
        (message := self.home / "message").touch()
        message.chmod(0o666)
        return self._image.command(
            map(expanded, words),
            variables,
            f"{rights['runAsUser']}:{rights['runAsGroup']}",
            rights.get("supplementalGroups", ()),
            [*mounts, (message, container["terminationMessagePath"], False)],
            rights.get("readOnlyRootFilesystem", False),
        )

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def _stop(self):
        if self.process is None or self.process.poll() is not None:
            self._api.call("DELETE", self.path, {"gracePeriodSeconds": 0})
        elif not self._is_stopping:
            self._is_stopping = True
            self.process.terminate()

    def _field(self, source):
        path = source["fieldRef"]["fieldPath"]
        if annotation := re.fullmatch(r"metadata\.annotations\['(.*)'\]", path):
            return self.described["metadata"].get("annotations", {}).get(annotation[1], "")
        return {"spec.nodeName": self.spec["nodeName"], "status.hostIP": self._host}[path]

    def _directory(self, volume):
        if "hostPath" in volume:
            return self._node / volume["hostPath"]["path"].lstrip("/")
        return self.home / volume["name"]

    def _fill(self, volume):
        """Brings a volume up to date, and returns whether its source exists."""
        directory, objects = self._directory(volume), f"/api/v1/namespaces/{self.namespace}"
        directory.mkdir(parents=True, exist_ok=True)
        match volume:
            case {"hostPath": _}:
                return True
            case {"emptyDir": _}:
                directory.chmod(0o777)
                return True
            case {"configMap": {"name": name}}:
                found = self._api.call("GET", f"{objects}/configmaps/{name}")
                files = found and {name: text.encode() for name, text in found["data"].items()}
            case {"secret": {"secretName": name}}:
                found = self._api.call("GET", f"{objects}/secrets/{name}")
                files = found and {k: base64.b64decode(v) for k, v in found.get("data", {}).items()}
            case {"downwardAPI": {"items": items}}:
                files = {each["path"]: self._field(each).encode() for each in items}
            case {"projected": _}:
                files = {"token": self._token.encode(), "namespace": self.namespace.encode()}
                files["ca.crt"] = (self._api.tls / "ca.crt").read_bytes()
        if files is not None:
            _publish(directory, files)
        return files is not None

    def _status_of(self, container, state, is_ready=False):
        fixed = {"image": container["image"], "imageID": "", "restartCount": 0}
        return fixed | {"name": container["name"], "state": state, "ready": is_ready}

    def _report(self):
        [main], is_ready = self.spec["containers"], not self._steps and self._passes_probe()
        state = {"waiting": {}} if self._steps else {"running": {"startedAt": self._started_at}}
        status = {
            "phase": "Pending" if self._steps else "Running",
            "hostIP": self._host,
            "conditions": [{"type": "Ready", "status": str(is_ready)}],
            "initContainerStatuses": list(self._finished),
            "containerStatuses": [self._status_of(main, state, is_ready)],
        }
        if status != self._reported:
            self._api.call("PATCH", f"{self.path}/status", {"status": status})
            self._reported = status

    def _passes_probe(self):
        [main] = self.spec["containers"]
        if not (probe := main.get("readinessProbe", {}).get("httpGet")):
            return True
        [port] = [each["containerPort"] for each in main["ports"] if each["name"] == probe["port"]]
        with contextlib.suppress(httpx2.TransportError):
            url = f"http://{self._host}:{port}{probe['path']}"
            return httpx2.get(url, trust_env=False, verify=False).is_success
        return False


class Kubelets(contextlib.ExitStack):
    """Runs the pods of all nodes, on one thread."""

    def __init__(self, api, image, home):
        super().__init__()
        self.hosts, self.pods = {}, {}
        self._api, self._image, self._home = api, image, home
        self._lost, self._lock, self._closed = set(), threading.Lock(), threading.Event()
        thread = threading.Thread(target=self._run)
        self.callback(lambda: [pod.kill() for pod in self.pods.values()])
        self.callback(thread.join)
        self.callback(self._closed.set)
        thread.start()

    def add_node(self, name, labels=GPU, taints=()):
        self.hosts[name] = f"127.0.0.{len(self.hosts) + 2}"
        self._api.call("POST", "/api/v1/nodes", {"metadata": {"name": name, "labels": labels}})
        room = {"cpu": "64", "memory": "1Ti", "pods": "100"}
        status = {"capacity": room, "allocatable": room}
        self._api.call("PATCH", f"/api/v1/nodes/{name}/status", {"status": status})
        # This replaces the taint that a new node has until it is ready.
        self._api.call("PATCH", f"/api/v1/nodes/{name}", {"spec": {"taints": list(taints)}})

    def lose_node(self, name):
        """As after a power cut, its pods stay running in the API, and are marked not ready."""
        with self._lock:
            self._lost.add(name)
            for pod in self.pods.values():
                if pod.spec["nodeName"] == name:
                    pod.kill()
                    status = {"conditions": [{"type": "Ready", "status": "False"}]}
                    self._api.call("PATCH", f"{pod.path}/status", {"status": status})

    def find(self, prefix, node=None):
        pods = [each for each in list(self.pods.values()) if each.name.startswith(prefix)]
        return [each for each in pods if node in (None, each.spec["nodeName"])]

    def _run(self):
        while not self._closed.wait(_POLL_S):
            try:
                with self._lock:
                    self._sync()
            except httpx2.TransportError:
                pass  # A test has stopped the API server.
            except AssertionError:
                traceback.print_exc()

    def _sync(self):
        listed = {p["metadata"]["uid"]: p for p in self._api.call("GET", "/api/v1/pods")["items"]}
        for uid in self.pods.keys() - listed.keys():
            self.pods.pop(uid).kill()
        for uid, described in listed.items():
            if (node := described["spec"].get("nodeName")) and node not in self._lost:
                if uid not in self.pods:
                    place = self._home / node, self.hosts[node]
                    self.pods[uid] = Pod(self._api, self._image, *place, described)
                self.pods[uid].described = described
                self.pods[uid].sync()
