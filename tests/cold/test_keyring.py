import os
import stat

import pytest

from gpucache.cold.keyring import Keyring


def test_a_key_that_another_shard_made_at_the_same_moment_is_kept(tmp_path, monkeypatch):
    path, theirs, ours = tmp_path / "state/private/cold.key", Keyring.create(), Keyring.create()

    def create_after_the_other_shard():
        theirs.save(path)
        return ours

    monkeypatch.setattr(Keyring, "create", create_after_the_other_shard)
    assert Keyring.read_or_create(path) == theirs
    assert os.listdir(path.parent) == [path.name]


def test_a_new_key_file_is_private_and_a_rotation_keeps_the_mode_that_it_was_given(tmp_path):
    path = tmp_path / "cold.key"
    rotated = Keyring.read_or_create(path).rotated()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    path.chmod(0o640)
    rotated.save(path)
    assert (Keyring.read(path), stat.S_IMODE(path.stat().st_mode)) == (rotated, 0o640)


def test_a_new_key_file_is_synced_and_then_its_folder(tmp_path, monkeypatch):
    path, synced = tmp_path / "cold.key", []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(os.fstat(fd).st_ino))
    Keyring.read_or_create(path)
    assert synced == [path.stat().st_ino, tmp_path.stat().st_ino]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can write another user's files")
def test_a_key_that_root_makes_in_another_users_folder_is_not_given_to_that_user(tmp_path):
    os.chown(tmp_path, 4321, 4321)
    path, nested = tmp_path / "cold.key", tmp_path / "keys/cold.key"
    keyring = Keyring.read_or_create(path)
    Keyring.read_or_create(nested)
    assert [each.stat().st_uid for each in (path, nested, nested.parent)] == [0, 0, 0]
    os.chown(path, 1234, 1234)
    keyring.rotated().save(path)
    assert path.stat().st_uid == 1234


def test_every_folder_that_a_new_key_file_needs_is_synced_in_its_parent(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(os.readlink(f"/proc/self/fd/{fd}")))
    Keyring.read_or_create(tmp_path / "state" / "private" / "cold.key")
    folders = (tmp_path, tmp_path / "state", tmp_path / "state" / "private")
    assert [each for each in synced if os.path.isdir(each)] == list(map(str, folders))
