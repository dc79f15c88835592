"""Paths as users spell them, and writes that either finish or leave no trace."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

PathLike = str | os.PathLike[str]


def local_path(name: str, path: PathLike) -> Path:
    """Absolute, so that it survives a `chdir`, and past any link, so that a rename keeps the link."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"{name} must be a path, got {path!r}")
    text = os.fsdecode(path)
    if not text or re.match(r"\w{2,}://", text):
        raise ValueError(f"{name} must be a path on this machine, got {text!r}")
    return Path(text).expanduser().resolve()


def check_writable(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    _partial(path).touch()
    _partial(path).unlink()


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole: a kill leaves the old one or the new one."""
    try:
        with _partial(path).open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        _partial(path).replace(path)
    except (OSError, RuntimeError) as error:
        # torch.save buries the system's error under one of its own.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise OSError(cause.errno, f"{cause.strerror or cause}; {path} was left as it was") from error
    finally:
        _partial(path).unlink(missing_ok=True)


def _partial(path: Path) -> Path:
    return path.with_name(f"{path.name}.partial")
