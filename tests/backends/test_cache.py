"""The disk cache, and what happens with no compiler."""

import errno
import multiprocessing
import os
import shutil
import tempfile
import time
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import Twins, labelled, mlp

from nnf_trainer import FallbackWarning, Trainer
from nnf_trainer.backends import cache


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NNF_TRAINER_CACHE", str(tmp_path / "cache"))


def fetch(key, builds, size=1):
    def fill(folder):
        builds.append(key)
        (folder / "code").write_text(key * size)

    with cache.entry([key], fill) as folder:
        assert (folder / "code").read_text() == key * size
        return folder


@pytest.mark.parametrize("damage", [lambda path: path.write_bytes(b"\xff"), lambda path: path.unlink()])
@pytest.mark.parametrize("name", ["code", "sealed"])
def test_an_entry_is_built_once_and_again_if_damaged(damage, name):
    builds = []
    fetch("a", builds)
    damage(fetch("a", builds) / name)
    fetch("a", builds)
    assert builds == ["a", "a"]


def test_a_new_version_does_not_use_old_entries(monkeypatch):
    builds = []
    fetch("a", builds)
    monkeypatch.setattr(cache, "__version__", "99")
    fetch("a", builds)
    assert builds == ["a", "a"]


def test_the_entries_used_longest_ago_are_evicted(monkeypatch):
    monkeypatch.setattr(cache, "LIMIT_BYTES", 2500)
    builds = []
    for key in "abacab":
        fetch(key, builds, 1000)
        time.sleep(0.02)  # file times are coarse
    assert builds == ["a", "b", "c", "b"]


def aliased(key, aliases, size=1):
    with cache.entry([key], lambda folder: (folder / "code").write_text(key * size), aliases):
        pass


def found(aliases):
    return cache.entries_with(aliases, lambda folder: (folder / "code").read_text()[0])


def test_an_entry_is_found_by_its_aliases_until_it_is_evicted(monkeypatch):
    monkeypatch.setattr(cache, "LIMIT_BYTES", 2500)
    for key, aliases in {"a": "wx", "b": "y"}.items():
        aliased(key, aliases, 1000)
    assert found("wxyz") == {"w": "a", "x": "a", "y": "b"}
    time.sleep(0.02)  # file times are coarse
    found("y")
    aliased("c", "z", 1000)
    assert found("wxyz") == {"y": "b", "z": "c"}
    assert len(list(cache.root().glob("aliases/*"))) == 2


@pytest.mark.parametrize("damage", ["emptied", "garbled", "led to another entry", "its entry changed"])
def test_a_damaged_alias_finds_nothing_until_its_entry_is_asked_for_again(damage):
    aliased("a", "x")
    ((alias,), (code,)) = cache.root().glob("aliases/*"), cache.root().glob("*/code")
    aliased("b", "y")
    (other,) = set(cache.root().glob("aliases/*")) - {alias}
    contents = {"emptied": b"", "garbled": b"../" * 99}.get(damage, other.read_bytes())
    (code if damage == "its entry changed" else alias).write_bytes(contents)
    assert found("xy") == {"y": "b"}
    aliased("a", "x")
    assert found("xy") == {"x": "a", "y": "b"}


def test_the_cache_is_private():
    folder = cache.root()
    assert folder.stat().st_mode & 0o077 == 0
    folder.chmod(0o777)
    with pytest.raises(PermissionError, match="only you"):
        fetch("a", [])


def builder_of_shared_entry(_):
    def fill(folder):
        time.sleep(0.2)
        (folder / "code").write_text(str(os.getpid()))

    with cache.entry(["shared"], fill) as folder:
        return (folder / "code").read_text()


def test_concurrent_processes_share_one_build():
    with multiprocessing.get_context("fork").Pool(3) as pool:
        assert len(set(pool.map(builder_of_shared_entry, range(3), chunksize=1))) == 1


def as_an_ordinary_user(function):
    """Runs it in a child. Permissions mean nothing to root, so a child of root becomes the user `nobody`."""

    def in_child():
        if os.getuid() == 0:
            os.setuid(65534)
        with tempfile.TemporaryDirectory() as folder:
            os.environ["NNF_TRAINER_CACHE"] = folder
            function()

    child = multiprocessing.get_context("fork").Process(target=in_child)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_a_read_only_cache_serves_what_it_has_and_warns_once():
    def use():
        builds = []
        fetch("a", builds)
        for path in (*cache.root().rglob("*"), cache.root()):
            path.chmod(0o500)
        with pytest.warns(UserWarning, match="NNF_TRAINER_CACHE") as caught:
            folders = [fetch(key, builds) for key in "abab"]
        assert len(caught) == 1
        assert builds == ["a", "b", "b"]
        assert [folder.exists() for folder in folders] == [True, False, True, False]

    as_an_ordinary_user(use)


def test_a_read_only_cache_of_another_user_is_not_trusted(monkeypatch):
    builds = []
    fetch("a", builds)
    someone_else = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: someone_else)
    monkeypatch.setattr(os, "access", lambda *_: False)
    with pytest.warns(UserWarning, match="NNF_TRAINER_CACHE"):
        fetch("a", builds)
    assert builds == ["a", "a"]


def test_a_user_with_no_home_folder_goes_without_a_cache(monkeypatch):
    monkeypatch.delenv("NNF_TRAINER_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(Path, "home", lambda: Path("~no such user").expanduser())
    with pytest.warns(UserWarning, match="NNF_TRAINER_CACHE"):
        assert not fetch("a", []).exists()


def no_room(*args, **kwargs):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("fault", ["full", "cannot be made"])
def test_without_a_cache_steps_are_compiled_after_one_warning(fault, tmp_path, monkeypatch):
    if fault == "full":
        monkeypatch.setattr(shutil, "copyfile", no_room)
    else:
        (tmp_path / "cache").write_text("a file is in the way")
    pair = Twins(mlp(5, 3), F.cross_entropy)
    with pytest.warns(UserWarning, match="NNF_TRAINER_CACHE") as caught:
        for rows in (4, 3):
            pair.step(*labelled(rows))
    assert len(caught) == 1
    assert not [path for path in tmp_path.glob("cache/compiled/*") if path.is_dir()]


def test_with_no_room_to_compile_there_is_one_warning_and_eager_steps(monkeypatch):
    monkeypatch.setattr(tempfile, "mkdtemp", no_room)
    pair = Twins(mlp(5, 3), F.cross_entropy, strict=False)
    with pytest.warns(FallbackWarning, match="No space.*NNF_TRAINER_CACHE") as caught:
        for rows in (4, 4, 3):
            pair.step(*labelled(rows))
    assert len(caught) == 1


def test_a_second_trainer_finds_the_library():
    def libraries():
        Twins(mlp(5, 3), F.cross_entropy).train(*labelled())
        return {path: path.stat().st_mtime_ns for path in cache.root().glob("*/*.so")}

    first = libraries()
    assert first
    assert libraries() == first


def test_with_no_compiler_there_is_one_warning_and_eager_steps(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    model = mlp(5, 3)
    before = [p.detach().clone() for p in model.parameters()]
    trainer = Trainer(model, F.cross_entropy)
    with pytest.warns(FallbackWarning, match=r"install g\+\+") as warnings:
        for rows in (4, 4, 3):
            trainer(*labelled(rows))
    assert len(warnings) == 1
    assert not any(map(torch.equal, before, model.parameters()))
