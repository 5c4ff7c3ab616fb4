"""Finds the policies and the schema that ship with the package."""

from pathlib import Path

DEFAULT_POLICY = "pause_resume"

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds these folders inside the package; a checkout holds them beside it.
_ROOT = _PACKAGE if (_PACKAGE / "schemas").is_dir() else _PACKAGE.parent

SCHEMA_FILE = _ROOT / "schemas" / "policy.schema.json"


def bundled_policies() -> dict[str, Path]:
    return {path.stem: path for path in sorted((_ROOT / "policies").glob("*.yaml"))}
