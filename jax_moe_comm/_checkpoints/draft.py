"""A folder that does not look like a checkpoint until all of it is on the disk."""

import contextlib
import os
import pathlib
import shutil

# Nothing opens a checkpoint without it, so it gets its name last.
_LAST = "config.json"


class Draft:
    """Files are renamed, and not their folder, since that may be a mount point."""

    def __init__(self, destination: str | os.PathLike[str]) -> None:
        self.folder = pathlib.Path(destination).expanduser()
        if self.folder.exists() and (not self.folder.is_dir() or any(self.folder.iterdir())):
            raise FileExistsError(f"the destination {self.folder} must be a new or an empty folder")
        self._names: list[str] = []
        self._renamed: list[str] = []

    def path(self, name: str) -> pathlib.Path:
        return self.folder / f"{name}.partial"

    def copy(self, file: pathlib.Path, name: str) -> None:
        self.path(name).parent.mkdir(parents=True, exist_ok=True)
        self.path(name).touch(exist_ok=False)  # Of two jobs with one destination, the second fails.
        self._names.append(name)
        shutil.copyfile(file, self.path(name))

    def finish(self) -> None:
        for name in self._names:
            _flush(self.path(name))
        for name in sorted(self._names, key=_LAST.__eq__):
            if name == _LAST:
                _flush(self.folder)
            self.path(name).rename(self.folder / name)
            self._renamed.append(name)
        _flush(self.folder)

    def discard(self) -> None:
        """Leaves the destination empty, so that another try may use it."""
        for name in reversed(self._renamed):
            (self.folder / name).unlink()
        for name in self._names:
            self.path(name).unlink(missing_ok=True)
            for parent in pathlib.Path(name).parents[:-1]:
                with contextlib.suppress(OSError):  # It still has other files.
                    (self.folder / parent).rmdir()


def _flush(path: pathlib.Path) -> None:
    """Some file systems report a full disk only now."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
