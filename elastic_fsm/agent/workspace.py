"""A private copy of the project, for an agent whose working directory Ray may replace at any time."""

import os
import shutil
import tempfile
from pathlib import Path


class Workspace:
    def __init__(self) -> None:
        """Copies the working directory, and moves this process into the copy."""
        self._copy = Path(tempfile.mkdtemp(prefix="elastic-fsm-"))
        os.chdir(shutil.copytree(Path.cwd(), self._copy, dirs_exist_ok=True))
        self._copy.chmod(0o700)
        self._as_copied = self._modification_times()

    def delete_unless_written(self) -> Path | None:
        """If the script has written into the copy, keeps the copy and gives its path."""
        if self._modification_times() != self._as_copied:
            return self._copy
        shutil.rmtree(self._copy, ignore_errors=True)
        return None

    def _modification_times(self) -> dict[Path, int]:
        files = (path for path in self._copy.rglob("*") if "__pycache__" not in path.parts and path.is_file())
        return {path: path.stat().st_mtime_ns for path in files}
