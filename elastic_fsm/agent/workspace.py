"""The private directories of an agent on a cluster: a copy of the project, and a compile cache."""

import os
import shutil
import tempfile
from pathlib import Path


class Workspace:
    def __init__(self) -> None:
        """Copies the working directory, which Ray may replace at any time, and moves this process into the copy."""
        self._root = Path(tempfile.mkdtemp(prefix="elastic-fsm-"))
        self.compile_cache = self._root / "compile-cache"
        self.compile_cache.mkdir()
        self._copy = self._root / "work"
        os.chdir(shutil.copytree(Path.cwd(), self._copy))
        self._as_copied = self._modification_times()

    def delete_unless_written(self) -> Path | None:
        """If the script has written into the copy, keeps the copy and gives its path."""
        is_written = self._modification_times() != self._as_copied
        shutil.rmtree(self.compile_cache if is_written else self._root, ignore_errors=True)
        return self._copy if is_written else None

    def _modification_times(self) -> dict[Path, int]:
        files = (path for path in self._copy.rglob("*") if "__pycache__" not in path.parts and path.is_file())
        return {path: path.stat().st_mtime_ns for path in files}
