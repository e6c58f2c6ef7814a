"""A file appears whole or not at all, and harms nothing that was there."""

import os
import stat

import pytest

from nnf_trainer.support.files import replacing, replacing_in


def contents(folder):
    return {file.name: file.read_text() for file in folder.iterdir()}


def write_three(folder, then=lambda: None):
    with replacing_in(folder) as new:
        for name in "abc":
            (new / name).write_text("new")
        then()


@pytest.mark.parametrize("failing_rename", [None, 0, 1, 2])
def test_a_failure_leaves_the_folder_as_it_was(failing_rename, tmp_path, monkeypatch):
    for name in "ac":
        (tmp_path / name).write_text("old")
    renames, replace = iter(range(9)), os.replace

    def fail():
        raise OSError("no room")

    monkeypatch.setattr(os, "replace", lambda *x: fail() if next(renames) == failing_rename else replace(*x))
    with pytest.raises(OSError, match="no room"):
        write_three(tmp_path, fail if failing_rename is None else lambda: None)
    assert contents(tmp_path) == {"a": "old", "c": "old"}


def test_a_folder_in_the_way_is_kept_and_nothing_is_written(tmp_path):
    (tmp_path / "c").mkdir()
    with pytest.raises(IsADirectoryError):
        write_three(tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == ["c"]


def test_links_are_followed_and_permissions_are_kept(tmp_path):
    (folder := tmp_path / "folder").mkdir()
    (folder / "a").symlink_to("../private")
    (folder / "b").symlink_to("../absent")
    (tmp_path / "private").touch(0o600)
    os.utime(tmp_path / "private", (0, 0))
    (tmp_path / "ordinary").touch()
    write_three(folder)
    assert contents(folder) == dict.fromkeys("abc", "new") and (folder / "a").is_symlink()
    private, absent, ordinary = ((tmp_path / name).stat() for name in ("private", "absent", "ordinary"))
    assert stat.S_IMODE(private.st_mode) == 0o600 and private.st_mtime > 0
    assert absent.st_mode == ordinary.st_mode


def test_a_pipe_is_written_to(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        with replacing(pipe) as new:
            new.write_text("new")
        assert reader.read() == "new" and pipe.is_fifo()


@pytest.mark.skipif(os.getuid() == 0, reason="root may write to any file")
def test_a_read_only_file_is_not_replaced(tmp_path):
    (tmp_path / "a").touch(0o444)
    with pytest.raises(PermissionError):
        write_three(tmp_path)
    assert contents(tmp_path) == {"a": ""}
