"""Writes files so that they appear whole or not at all, with the permissions of those that they replace."""

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from .interrupts import Uninterrupted


def write_file(path: Path, contents: str | bytes) -> None:
    with replacing(path) as new:
        new.write_bytes(contents.encode() if isinstance(contents, str) else contents)


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A path to write to in place of `path`. Files that are written beside it come along."""
    if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
        yield Path(path)  # a pipe or a device has no contents to lose, and must stay what it is
        return
    target = resolved(path)
    with replacing_in(target.parent, last=target.name) as scratch:
        yield scratch / target.name


@contextlib.contextmanager
def replacing_in(folder: Path, last: str = "") -> Iterator[Path]:
    """An empty folder, whose files all move to `folder` if the block ends well. Otherwise none does.

    A symbolic link is followed, and a file keeps the permissions and the owner of the one that it replaces.
    The file named `last` may refer to the others, and so moves after them.
    """
    if not folder.is_dir():
        raise FileNotFoundError(errno.ENOENT, "there is no such folder", os.fspath(folder))
    with contextlib.ExitStack() as cleanup:
        yield (scratch := _scratch_in(folder, cleanup))
        names = sorted((file.name for file in scratch.iterdir()), key=lambda name: (name == last, name))
        targets = {name: resolved(folder / name) for name in names}
        staged = {target: _staged(scratch / name, target, cleanup) for name, target in targets.items()}
        with Uninterrupted():
            _put_in_place(staged)


def resolved(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.realpath(path))


def copy_permissions(old: Path, new: Path) -> None:
    """Copies the mode and access control lists, and the group and owner as far as this user may."""
    status = old.stat()
    with contextlib.suppress(PermissionError):
        os.chown(new, -1, status.st_gid)
        os.chown(new, status.st_uid, -1)
    shutil.copystat(old, new)
    os.utime(new)


def _scratch_in(folder: Path, cleanup: contextlib.ExitStack) -> Path:
    """A temporary folder that only this user can enter, so a private file is never open to others."""
    return Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix=".nnf_trainer.", dir=folder)))


def _staged(file: Path, target: Path, cleanup: contextlib.ExitStack) -> Path:
    """The file, on the disk of `target` and in a folder of its own, so that only a rename remains."""
    if target.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), os.fspath(target))
    if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
        raise PermissionError(errno.EACCES, "it is not a file that may be written", os.fspath(target))
    staged = Path(shutil.move(file, _scratch_in(target.parent, cleanup) / "new"))
    with staged.open("rb") as opened:
        os.fsync(opened.fileno())
    if target.exists():
        copy_permissions(target, staged)
    return staged


def _put_in_place(staged: Mapping[Path, Path]) -> None:
    """Renames the files. Until the last is in place, the old ones are kept, to be put back on a failure."""
    with contextlib.ExitStack() as undo:
        for position, (target, file) in enumerate(staged.items(), 1):
            if not target.exists():
                undo.callback(target.unlink, missing_ok=True)
            elif position < len(staged):
                undo.callback(os.replace, _kept(target, file.with_name("old")), target)
            os.replace(file, target)
        undo.pop_all()


def _kept(file: Path, other: Path) -> Path:
    """The file under another name. It keeps its own meanwhile, where the file system has hard links."""
    try:
        other.hardlink_to(file)
    except OSError:
        file.rename(other)
    return other
