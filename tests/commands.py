"""Runs a command in this process."""

import json

from click.testing import CliRunner

from elastic_fsm.cli import main

FREE = [word for name in ("save", "restore", "restart", "snapshot") for word in (f"--{name}-cost", "0s")]


def command(*words, code=0):
    result = CliRunner().invoke(main, [*map(str, words)], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def command_json(*words):
    return json.loads(command(*words, "--json").stdout)
