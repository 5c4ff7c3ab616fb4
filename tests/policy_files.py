"""Writes policy files into the current directory, and loads them."""

from pathlib import Path
from textwrap import dedent

import pytest

from elastic_fsm import PolicyError, load_policy

HEAD = "version: 1\nextends: pause_resume\n"


@pytest.fixture(autouse=True)
def empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else dedent(content).lstrip("\n").encode())
    return name


def load(content):
    return load_policy(write("p.yaml", content))


def child(body):
    """The source of a child of pause_resume. `body` starts on line 3."""
    return HEAD + dedent(body).lstrip("\n")


def refusal(source):
    """The lines of the error that loading a path or a name raises."""
    with pytest.raises(PolicyError) as caught:
        load_policy(source)
    return str(caught.value).splitlines()


def findings(content):
    return refusal(write("p.yaml", content))
