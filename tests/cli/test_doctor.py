import datetime
import functools
import json
import resource
import shutil
import subprocess

import pytest

from gpucache import Unavailable, vmm
from gpucache.cli.doctor import gpu
from gpucache.cli.doctor.outcome import Failed
from gpucache.cuda.device import Device
from gpucache.cuda.driver import CudaError
from gpucache.security import authority
from tests.cli.commands import command, words_for
from tests.support import fake_gpu
from tests.support.server_process import acl
from tests.support.servers import eventually, status

GPU_CHECKS = ("driver", "pinning", "sharing", "pcie")
SERVICE_CHECKS = ("certificates", "server", "lanes", "shared_path", "cold_tier")


def doctor(*words, server=None):
    return findings(command("doctor", "--json", *words, server=server))


def findings(result):
    assert result.stderr == ""
    found = json.loads(result.stdout)
    assert result.returncode == any(each["outcome"] == "failed" for each in found.values())
    return {name: f"{each['outcome']}: {each['detail']}" for name, each in found.items()}


def outcomes(found, names):
    return [found[name].partition(":")[0] for name in names]


@pytest.fixture
def no_gpu(monkeypatch):
    """The variable alone would not hide a GPU from this process once it has loaded the driver."""

    def find_none():
        raise Unavailable("no GPU: none is visible")

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(vmm, "gpus", find_none)


def test_a_bare_machine_fails_nothing(no_gpu):
    result = command("doctor")
    lines = [line.split(None, 3) for line in result.stdout.splitlines()]
    assert [line[1] for line in lines if line[0] == "passed"] == ["memory", "files"]
    assert [line[2] for line in lines if line[0] == "not"] == [*GPU_CHECKS, "rdma", *SERVICE_CHECKS]
    assert result.returncode == 0


def test_what_was_asked_for_and_is_missing_fails_with_its_remedy(no_gpu):
    flags = ["--json", "--gpu", "--host-memory", "900TiB", "--address", "127.0.0.1:1"]
    few_files = functools.partial(resource.setrlimit, resource.RLIMIT_NOFILE, (256, 256))
    words = words_for("doctor", *flags)
    found = findings(subprocess.run(words, capture_output=True, text=True, preexec_fn=few_files))
    assert found["driver"].startswith("failed: no GPU")
    assert found["memory"].startswith("failed: host memory of 900 TiB does not fit")
    assert found["files"].startswith("failed: only 256 files")
    assert found["certificates"].startswith("failed: no credentials")
    assert found["server"] == "not run: it needs credentials"


def test_a_sound_server_passes_until_its_cold_tier_breaks_and_it_stops(
    no_gpu, start_server, tmp_path
):
    server = start_server("16MiB", cold=tmp_path / "cold", config="[cold]\nflush_seconds = 0.1")
    assert outcomes(doctor(server=server), SERVICE_CHECKS) == ["passed"] * 5
    assert status(server)["blocks"] == 0

    shutil.rmtree(tmp_path / "cold")
    (tmp_path / "cold").touch()
    eventually(lambda: doctor(server=server)["cold_tier"].startswith("failed"), 120)

    server.credentials = shutil.copy(server.credentials, tmp_path)
    server.close()
    found = doctor(server=server)
    assert outcomes(found, SERVICE_CHECKS) == ["passed", "failed", *["not run"] * 3]
    assert "is gpucache-server running" in found["server"]


def test_checks_that_an_identity_may_not_make_are_not_run(no_gpu, start_server):
    server = start_server("16MiB", config=acl("default", "chat", ["read", "write"]))
    found = doctor(server=server)
    assert outcomes(found, SERVICE_CHECKS) == [*["passed"] * 3, "not run", "not run"]
    assert "'map'" in found["shared_path"]
    assert "'operate'" in found["cold_tier"]


def test_credentials_of_another_ca_that_end_soon_fail_twice(no_gpu, server, tmp_path):
    soon = authority.Authority.create().client_credentials("late", datetime.timedelta(seconds=200))
    server.credentials = tmp_path / "other.pem"
    server.credentials.write_bytes(soon)
    found = doctor(server=server)
    assert outcomes(found, SERVICE_CHECKS[:2]) == ["failed", "failed"]
    assert found["certificates"].endswith("renew it")


@pytest.mark.gpu
def test_a_real_gpu_passes():
    words = words_for("doctor", "--json", "--gpu")
    found = findings(subprocess.run(words, capture_output=True, text=True))
    assert outcomes(found, GPU_CHECKS) == ["passed"] * 4, found


def test_a_fake_gpu_passes_until_its_driver_misbehaves(monkeypatch, tmp_path):
    fake_gpu.install(monkeypatch, tmp_path)
    monkeypatch.setattr(gpu, "PINNED_BYTES", 2 << 20)
    monkeypatch.setattr(gpu, "LEAST_BYTES_PER_S", 0)
    assert fake_gpu.LABELS[0] in gpu.driver(required=True)
    assert all(check() for check in (gpu.pinning, gpu.sharing, gpu.pcie))

    monkeypatch.setattr(gpu, "LEAST_BYTES_PER_S", 1e15)
    with pytest.raises(Failed, match="generation and width"):
        gpu.pcie()
    monkeypatch.setattr(Device, "copy", lambda *_: None)
    with pytest.raises(Failed, match="it read other bytes"):
        gpu.sharing()

    def refuse(*_):
        raise CudaError("cuMemHostRegister failed")

    monkeypatch.setattr(Device, "register", refuse)
    with pytest.raises(Failed, match="cuMemHostRegister failed; raise `ulimit -l`"):
        gpu.pinning()
