"""The disk cache of compiled code.

It is disposable. An entry that is missing or damaged is built again, and one that cannot be kept is used from
the temporary folder in which it was built.
"""

import contextlib
import hashlib
import os
import re
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from filelock import FileLock

from ..errors import UnsupportedError
from ..support import notices
from ..version import __version__

T = TypeVar("T")

LIMIT_BYTES = 1 << 30
_SEAL = "sealed"  # holds the digest of an entry's files; its time is that of the entry's last use
_ALIASES = "aliases"  # in an entry, lists them. In the cache, a folder in which each names its entry
_NAME_LENGTH = 40  # of an entry, in hexadecimal digits of its key's hash
_LOCK_NAME_LENGTH = 2  # entries share 256 locks, so that locks need never be deleted
_WRITABLE_BY_OTHERS = 0o022

_warned: set[Path] = set()  # the caches that the user knows cannot be written to
_warning = threading.Lock()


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
def entry(key: Sequence[str], fill: Callable[[Path], None], aliases: Iterable[str] = ()) -> Iterator[Path]:
    """A folder that holds what `fill` writes for `key`. It stays in place until the block ends.

    From then on `entries_with` finds it by each of `aliases`.
    """
    folder, names = _folder_for(key), [_name_for([alias]) for alias in aliases]
    with contextlib.ExitStack() as held:
        trusted = _is_trusted(folder.parent)
        locked = trusted and _try_to_lock(folder, held)
        if trusted and _try_to_use(folder):
            _try_to_alias(folder, names)
            yield folder
            return
        built = _build(fill, held)
        stored = locked and _try_to_store(built, folder, names)
        yield folder if stored else built
    if stored:
        _evict(folder)


def entries_with(aliases: Iterable[str], use: Callable[[Path], T]) -> dict[str, T]:
    """For each alias that leads to a whole entry, what `use` makes of that. It gets each entry once."""
    cache = root()
    if not _is_trusted(cache):
        return {}
    wanted: dict[str, dict[str, str]] = {}  # by the entry, and then by the name of the alias
    for alias in aliases:
        name = _name_for([alias])
        with contextlib.suppress(OSError), open(os.path.join(cache, _ALIASES, name), "rb") as file:
            wanted.setdefault(file.read(_NAME_LENGTH // 2).hex(), {})[name] = alias
    found: dict[str, T] = {}
    wanted.pop("", None)  # aliases that were left empty
    for entry_name, own in wanted.items():
        with _held(cache / entry_name) as folder:
            if folder and (served := own.keys() & _aliases_of(folder)):
                found |= dict.fromkeys(map(own.__getitem__, served), use(folder))
    return found


def read(key: Sequence[str]) -> dict[str, bytes] | None:
    """The files that `write` stored under `key`, if they are there and whole."""
    with _held(_folder_for(key)) as folder:
        if folder is None:
            return None
        return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != _SEAL}


@contextlib.contextmanager
def _held(folder: Path) -> Iterator[Path | None]:
    """An entry, if it is there and whole."""
    with contextlib.ExitStack() as held:
        if _is_trusted(folder.parent) and folder.exists():
            _try_to_lock(folder, held)
            yield folder if _try_to_use(folder) else None
        else:
            yield None


def write(key: Sequence[str], files: Mapping[str, bytes]) -> None:
    def fill(folder: Path) -> None:
        for name, data in files.items():
            (folder / name).write_bytes(data)

    with entry(key, fill):
        pass


def _folder_for(key: Sequence[str]) -> Path:
    return root() / _name_for(key)


def _name_for(key: Sequence[str]) -> str:
    return hashlib.sha256(repr((__version__, *key)).encode()).hexdigest()[:_NAME_LENGTH]


def _warn_once(cache: Path, cause: object) -> None:
    with _warning:
        is_news = cache not in _warned
        _warned.add(cache)
    if is_news:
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


def _try_to_use(folder: Path) -> bool:
    """Whether an entry is whole. If so, it counts as just used."""
    try:
        if (folder / _SEAL).read_bytes() != _digest(folder):
            return False
    except OSError:
        return False
    with contextlib.suppress(OSError):
        (folder / _SEAL).touch()
    return True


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


def _try_to_store(built: Path, folder: Path, aliases: Sequence[str]) -> bool:
    shutil.rmtree(folder, ignore_errors=True)
    try:
        folder.mkdir()
        if aliases:
            (built / _ALIASES).write_text("\n".join(aliases), encoding="ascii")
        for path in built.iterdir():
            shutil.copy(path, folder)
        (folder / _SEAL).write_bytes(_digest(built))
    except OSError as error:
        shutil.rmtree(folder, ignore_errors=True)
        _warn_once(folder.parent, error)
        return False
    _try_to_alias(folder, aliases)
    return True


def _try_to_alias(folder: Path, aliases: Sequence[str]) -> None:
    with contextlib.suppress(OSError):
        for alias in aliases:
            (folder.parent / _ALIASES).mkdir(exist_ok=True)
            (folder.parent / _ALIASES / alias).write_bytes(bytes.fromhex(folder.name))


def _aliases_of(folder: Path) -> list[str]:
    """Anything else that a damaged list may hold is left out."""
    try:
        return re.findall(f"[0-9a-f]{{{_NAME_LENGTH}}}", (folder / _ALIASES).read_text(encoding="latin-1"))
    except OSError:
        return []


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
                for alias in _aliases_of(folder):
                    (folder.parent / _ALIASES / alias).unlink(missing_ok=True)
                shutil.rmtree(folder, ignore_errors=True)
                excess -= size
