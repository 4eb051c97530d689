"""Builds deploy/Dockerfile with no registry, and starts commands in the result."""

import json
import os
import shlex
import shutil
import ssl
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.deploy.api_server import require, run
from tests.support.manual import ROOT


@dataclass(frozen=True)
class Image:
    root: Path
    config: dict

    @property
    def environment(self):
        return dict(each.split("=", 1) for each in self.config["Env"])

    def command(self, words, environment, user, groups=(), mounts=(), is_read_only=True):
        """A command line that runs `words` in a mount namespace, and keeps its process id.

        Each of `mounts` is a file or directory, its path inside, and whether it is read-only.
        """
        devices = [(Path("/dev", name), f"/dev/{name}", False) for name in ("null", "urandom")]
        steps = []
        for source, path, read_only in [(self.root, "/", is_read_only), *devices, *mounts]:
            target = self.root / path.replace("/var/run/", "/run/").lstrip("/")
            target.mkdir(parents=True, exist_ok=True) if source.is_dir() else target.touch()
            steps.append(["mount", "--bind", source, target])
            steps += [["mount", "-o", "remount,bind,ro", target]] * read_only
        steps.append(["mount", "-t", "proc", "proc", self.root / "proc"])
        identity = f"--userspec={user}", f"--groups={','.join(map(str, groups))}"
        variables = (f"{name}={value}" for name, value in (self.environment | environment).items())
        steps.append(["exec", "chroot", *identity, self.root, "env", "-i", *variables, *words])
        script = " && ".join(shlex.join(map(str, step)) for step in steps)
        return ["unshare", "--mount", "sh", "-c", script]


def build_image(home):
    require("buildah", "debootstrap")
    if os.geteuid() != 0:
        pytest.skip("only root can build and enter the image")
    buildah = ["buildah", "--storage-driver=vfs", f"--root={home}/store", f"--runroot={home}/run"]
    empty = run(*buildah, "from", "scratch").strip()
    _install_debian(Path(run(*buildah, "mount", empty).strip()))
    run(*buildah, "commit", "--rm", empty, "base")
    flags = "--isolation=chroot", "--pull-never", "--build-arg=BASE=localhost/base"
    run(*buildah, "build", *flags, "--file=deploy/Dockerfile", "--tag=gpucache", ".", cwd=ROOT)
    described = json.loads(run(*buildah, "inspect", "--type=image", "gpucache"))
    container = run(*buildah, "from", "--pull-never", "gpucache").strip()
    return Image(Path(run(*buildah, "mount", container).strip()), described["OCIv1"]["config"])


def _install_debian(root):
    """Makes the like of the default base image, which fetches packages as this machine does."""
    run("debootstrap", "--variant=minbase", "bookworm", root)
    root.chmod(0o755)
    (root / "etc/apt/apt.conf.d/99host").write_text(run("apt-config", "dump", "Acquire"))
    shutil.copy(ssl.get_default_verify_paths().cafile, root / "etc/host-ca.crt")
    (root / "etc/pip.conf").write_text("[global]\ncert = /etc/host-ca.crt\n")
