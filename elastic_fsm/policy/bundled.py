"""Finds the policies and the schema that ship with the package."""

import functools
from pathlib import Path

DEFAULT_POLICY = "pause_resume"

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds these directories inside the package; a checkout holds them beside it.
_ROOT = _PACKAGE if (_PACKAGE / "schemas").is_dir() else _PACKAGE.parent

SCHEMA_FILE = _ROOT / "schemas" / "policy.schema.json"


def bundled_policies() -> dict[str, Path]:
    """The absolute path of each bundled policy, by its name."""
    return {path.stem: path for path in sorted((_ROOT / "policies").glob("*.yaml"))}


@functools.cache
def bundled_names() -> dict[str, str]:
    """The name of each bundled policy, by its absolute path."""
    return {str(path): name for name, path in bundled_policies().items()}
