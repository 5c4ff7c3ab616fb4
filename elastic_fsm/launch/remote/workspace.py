"""An agent's own folders: a copy of the script's, which Ray may replace at any time, and a compile cache."""

import os
import shutil
import tempfile
from pathlib import Path


class Workspace:
    def __init__(self, with_script: bool) -> None:
        """With the script, this process then works in the copy of its present folder."""
        self._root = Path(tempfile.mkdtemp(prefix="elastic-fsm-"))
        self.cache, self._work = self._root / "compile-cache", self._root / "work"
        if with_script:
            os.chdir(shutil.copytree(Path.cwd(), self._work))
        self._given = self._files()

    def clear(self) -> Path | None:
        """Gives the working folder, and leaves it, if the script has written to it."""
        written = self._files() != self._given
        shutil.rmtree(self.cache if written else self._root, ignore_errors=True)
        return self._work if written else None

    def _files(self) -> dict[Path, int]:
        files = (path for path in self._work.rglob("*") if "__pycache__" not in path.parts and path.is_file())
        return {path: path.stat().st_mtime_ns for path in files}
