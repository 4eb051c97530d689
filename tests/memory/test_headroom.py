import pytest

from gpucache.memory.headroom import cgroup_limit_bytes, headroom

MIB = 1 << 20
AVAILABLE = 8192 * MIB
V1_UNLIMITED = 9223372036854771712


def mount(kind, point, mounted="/", options="rw"):
    return f"30 24 0:26 {mounted} {point} rw,nosuid shared:4 - {kind} {kind} {options}"


def v2(directory, limit, usage=0, cache=0):
    stat = f"anon 1\nactive_file {cache // 2}\ninactive_file {cache // 2}\nshmem {usage}"
    files = {"memory.max": limit, "memory.current": usage, "memory.stat": stat}
    return {f"{directory}/{name}": text for name, text in files.items()}


def v1(directory, limit, usage=0, cache=0):
    stat = f"inactive_file 1\ntotal_inactive_file {cache}"
    files = {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": usage, "memory.stat": stat}
    return {f"{directory}/{name}": text for name, text in files.items()}


@pytest.fixture
def room(tmp_path):
    def measure(memberships, mounts, files):
        files = {"proc/meminfo": f"MemTotal: 1 kB\nMemAvailable: {AVAILABLE >> 10} kB", **files}
        if memberships:
            files["proc/self/cgroup"] = memberships
            files["proc/self/mountinfo"] = "\n".join([mount("ext4", "/"), *mounts])
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return headroom(tmp_path)

    return measure


def test_without_cgroups_the_machine_decides(room):
    assert room("", [], {}).size_bytes == AVAILABLE


@pytest.mark.parametrize("limit", ["max", 2 * AVAILABLE])
def test_a_loose_limit_leaves_it_to_the_machine(room, limit, tmp_path):
    assert room("0::/a", [mount("cgroup2", "/cg")], v2("cg/a", limit)).size_bytes == AVAILABLE
    assert cgroup_limit_bytes(tmp_path) == (None if limit == "max" else limit)


def test_v2_takes_the_tightest_ancestor_and_counts_file_cache_as_free(room, tmp_path):
    files = v2("cg/a", 900 * MIB, 800 * MIB, 200 * MIB) | v2("cg/a/b", "max")
    files |= v2("cg/a/b/c", 500 * MIB) | v2("cg/sibling", MIB)
    found = room("0::/a/b/c", [mount("cgroup2", "/cg")], files)
    assert found.size_bytes == 300 * MIB
    assert found.source.endswith("cg/a")
    assert cgroup_limit_bytes(tmp_path) == 500 * MIB


@pytest.mark.parametrize("hybrid", [False, True])
def test_v1_reads_only_the_memory_hierarchy(room, hybrid, tmp_path):
    mounts = [mount("cgroup", f"/cg/{name}", options=f"rw,{name}") for name in ("cpu", "memory")]
    mounts += [mount("cgroup2", "/cg/unified")] * hybrid
    files = v1("cg/memory", V1_UNLIMITED) | v1("cg/memory/a", 500 * MIB, 150 * MIB, 50 * MIB)
    files |= v1("cg/cpu/a", MIB) | v1("cg/memory/b", MIB) | {"cg/unified/a/cgroup.procs": 1}
    memberships = "4:memory:/a\n3:cpu:/b\n1:name=systemd:/b" + "\n0::/a" * hybrid
    assert room(memberships, mounts, files).size_bytes == 400 * MIB
    assert cgroup_limit_bytes(tmp_path) == 500 * MIB


def test_a_hybrid_tree_may_keep_its_memory_controller_in_v2(room):
    mounts = [mount("cgroup", "/cg/cpu", options="rw,cpu"), mount("cgroup2", "/cg/unified")]
    files = v1("cg/cpu/a", MIB) | v2("cg/unified/a", 500 * MIB, 100 * MIB)
    assert room("3:cpu:/a\n0::/a", mounts, files).size_bytes == 400 * MIB


def test_v1_spells_no_limit_as_a_huge_one(room, tmp_path):
    mounts = [mount("cgroup", "/cg", options="rw,memory")]
    assert room("4:memory:/", mounts, v1("cg", V1_UNLIMITED)).size_bytes == AVAILABLE
    assert cgroup_limit_bytes(tmp_path) is None


@pytest.mark.parametrize(("ours", "mounted"), [("/", "/"), ("/pod/x", "/pod/x"), ("/", "/pod/x")])
def test_a_container_finds_its_limit_at_the_mount_point(room, ours, mounted):
    found = room(f"0::{ours}", [mount("cgroup2", "/cg", mounted)], v2("cg", 64 * MIB))
    assert found.size_bytes == 64 * MIB


def test_a_limit_without_statistics_still_holds(room):
    files = {"cg/memory.max": 64 * MIB, "cg/memory.current": 4 * MIB}
    assert room("0::/", [mount("cgroup2", "/cg")], files).size_bytes == 60 * MIB


def test_a_cgroup_over_its_limit_has_no_room(room):
    assert room("0::/", [mount("cgroup2", "/cg")], v2("cg", MIB, 2 * MIB)).size_bytes == 0
