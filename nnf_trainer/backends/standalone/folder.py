"""Puts an export's files into a folder that may hold the user's own, or those of an earlier export."""

import contextlib
import errno
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from ...support.files import replacing_in

_DIGESTS = "nnf_model.sha256"  # of the files as they were exported, in the format of `sha256sum`
_HEADER, _BANNER = "nnf_model.h", b"/* A training step, compiled by nnf_trainer."


@contextlib.contextmanager
def exporting_to(folder: Path) -> Iterator[Path]:
    """A folder to fill in its place. Only a file that is still as an export left it may be replaced."""
    with contextlib.ExitStack() as undo:
        for missing in reversed([x for x in (folder, *folder.parents) if not x.exists()]):
            missing.mkdir(exist_ok=True)
            undo.callback(_remove_if_empty, missing)
        with replacing_in(folder) as scratch:
            yield scratch
            lines = {file.name: _line_for(file) for file in sorted(scratch.iterdir())}
            (scratch / _DIGESTS).write_bytes(b"".join(lines.values()))
            if others := _not_ours(folder, lines):
                cause = f"the export would overwrite {', '.join(others)}, which you made or changed"
                advice = "Move that away, or choose another folder"
                raise FileExistsError(errno.EEXIST, f"{cause}. {advice}", os.fspath(folder))
        undo.pop_all()


def _not_ours(folder: Path, new: dict[str, bytes]) -> list[str]:
    """With no list of digests, only the header can show that the folder is an export."""
    digests, header = folder / _DIGESTS, folder / _HEADER
    if not digests.exists() and header.is_file() and header.read_bytes().startswith(_BANNER):
        return []
    known = {*new.values(), *(digests.read_bytes().splitlines(keepends=True) if digests.exists() else ())}
    return [name for name in new if (folder / name).is_file() and _line_for(folder / name) not in known]


def _line_for(file: Path) -> bytes:
    with file.open("rb") as opened:
        return f"{hashlib.file_digest(opened, 'sha256').hexdigest()}  {file.name}\n".encode()


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
