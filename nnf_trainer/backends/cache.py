"""The disk cache of compiled code.

It is disposable. An entry that is missing or damaged is built again, and one that cannot be kept is used from
the temporary folder in which it was built.
"""

import contextlib
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from filelock import FileLock

from ..errors import UnsupportedError
from ..support import notices
from ..version import __version__

LIMIT_BYTES = 1 << 30
_SEAL = "sealed"  # holds the digest of an entry's files; its time is that of the entry's last use
_NAME_LENGTH = 40  # of an entry, in hexadecimal digits of its key's hash
_LOCK_NAME_LENGTH = 2  # entries share 256 locks, so that locks need never be deleted
_WRITABLE_BY_OTHERS = 0o022

_warned: set[Path] = set()  # the caches that the user knows cannot be written to


def root() -> Path:
    """The cache's folder, which is made if it can be."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or _home() / ".cache"
    chosen = os.environ.get("NNF_TRAINER_CACHE") or Path(user_cache, "nnf_trainer")
    folder = Path(chosen).absolute() / "compiled"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        _warn_once(folder, error)
    return folder


def _home() -> Path:
    try:
        return Path.home()
    except RuntimeError:  # a container's user may have none, which is like having one that is read-only
        return Path(os.devnull)


@contextlib.contextmanager
def entry(key: Sequence[str], fill: Callable[[Path], None]) -> Iterator[Path]:
    """A folder that holds what `fill` writes for `key`. It stays in place until the block ends."""
    folder = _folder_for(key)
    with contextlib.ExitStack() as held:
        trusted = _is_trusted(folder.parent)
        locked = trusted and _try_to_lock(folder, held)
        if trusted and _is_intact(folder):
            with contextlib.suppress(OSError):
                (folder / _SEAL).touch()
            yield folder
            return
        built = _build(fill, held)
        stored = locked and _try_to_store(built, folder)
        yield folder if stored else built
    if stored:
        _evict(folder)


def read(key: Sequence[str]) -> dict[str, bytes] | None:
    """The files that `write` stored under `key`, if they are there and whole."""
    folder = _folder_for(key)
    with contextlib.ExitStack() as held:
        if not _is_trusted(folder.parent) or not folder.exists():
            return None
        _try_to_lock(folder, held)
        if not _is_intact(folder):
            return None
        with contextlib.suppress(OSError):
            (folder / _SEAL).touch()
        return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != _SEAL}


def write(key: Sequence[str], files: Mapping[str, bytes]) -> None:
    def fill(folder: Path) -> None:
        for name, data in files.items():
            (folder / name).write_bytes(data)

    with entry(key, fill):
        pass


def _folder_for(key: Sequence[str]) -> Path:
    return root() / hashlib.sha256(repr((__version__, *key)).encode()).hexdigest()[:_NAME_LENGTH]


def _warn_once(cache: Path, cause: object) -> None:
    if cache not in _warned:
        _warned.add(cache)
        notices.warn(
            f"compiled code cannot be kept in {cache} ({cause}), so it will be compiled again each time. "
            "Set NNF_TRAINER_CACHE to a folder of your own that has room"
        )


def _is_trusted(cache: Path) -> bool:
    """Whether it exists, and nobody else can have put code there."""
    try:
        status = cache.stat()
    except OSError as error:
        _warn_once(cache, error)
        return False
    if cache.is_dir() and status.st_uid == os.getuid() and not status.st_mode & _WRITABLE_BY_OTHERS:
        return True
    if cache.is_dir() and os.access(cache, os.W_OK):
        raise PermissionError(
            f"{cache} holds code that will be run, so only you may own it and write to it. "
            "Change that, or set NNF_TRAINER_CACHE to another folder"
        )
    _warn_once(cache, "it is read-only, and not yours alone")
    return False


def _lock(folder: Path) -> FileLock:
    return FileLock(folder.parent / f"{folder.name[:_LOCK_NAME_LENGTH]}.lock")


def _try_to_lock(folder: Path, held: contextlib.ExitStack) -> bool:
    try:
        held.enter_context(_lock(folder))
    except OSError as error:
        _warn_once(folder.parent, error)
        return False
    return True


def _is_intact(folder: Path) -> bool:
    try:
        return (folder / _SEAL).read_bytes() == _digest(folder)
    except OSError:
        return False


def _digest(folder: Path) -> bytes:
    files = sorted(path for path in folder.iterdir() if path.is_file() and path.name != _SEAL)
    digests = [(path.name, hashlib.sha256(path.read_bytes()).hexdigest()) for path in files]
    return hashlib.sha256(repr(digests).encode()).hexdigest().encode()


def _build(fill: Callable[[Path], None], held: contextlib.ExitStack) -> Path:
    """Outside the cache, because a compiler that runs out of room fails as it would on a fault of ours."""
    try:
        temporary = tempfile.TemporaryDirectory(prefix="nnf_trainer.", ignore_cleanup_errors=True)
        folder = Path(held.enter_context(temporary))
        fill(folder)
    except OSError as error:
        raise UnsupportedError(
            f"code cannot be compiled ({error}). It needs room in TMPDIR, and in NNF_TRAINER_CACHE to be kept"
        ) from error
    return folder


def _try_to_store(built: Path, folder: Path) -> bool:
    shutil.rmtree(folder, ignore_errors=True)
    try:
        folder.mkdir()
        for path in built.iterdir():
            shutil.copy(path, folder)
        (folder / _SEAL).write_bytes(_digest(built))
    except OSError as error:
        shutil.rmtree(folder, ignore_errors=True)
        _warn_once(folder.parent, error)
        return False
    return True


def _evict(newest: Path) -> None:
    """Deletes the entries that were used longest ago, until the rest fit the limit."""
    entries = []
    for folder in newest.parent.glob("[0-9a-f]" * _NAME_LENGTH):
        with contextlib.suppress(OSError):  # it is gone meanwhile
            statuses = [path.stat() for path in folder.iterdir()]
            last_use = max((status.st_mtime for status in statuses), default=0.0)
            entries.append((last_use, sum(status.st_size for status in statuses), folder))
    excess = sum(size for _, size, _ in entries) - LIMIT_BYTES
    for _, size, folder in sorted(entries):
        if excess > 0 and folder != newest:
            with contextlib.suppress(OSError), _lock(folder).acquire(timeout=0):  # not one that is in use
                shutil.rmtree(folder, ignore_errors=True)
                excess -= size
