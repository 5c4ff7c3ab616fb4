"""The options of the commands that meet at a supervisor's port: its address, and the token."""

import os
import re
from pathlib import Path
from typing import Any

import click

from elastic_fsm.rpc.file_messages import Address
from elastic_fsm.rpc.handshake import TOKEN_VARIABLE

MAX_TOKEN_LENGTH = 4096
MAX_NAME_LENGTH = 253  # as in DNS


class _HostAndPort(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    name = "host:port"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Address:
        host, _, port = value.strip().rpartition(":")
        host = host.strip("[]")
        if not (re.fullmatch(r"[\w.:%-]+", host) and re.fullmatch("[0-9]{1,5}", port) and 0 < int(port) < 65536):
            self.fail(f"write HOST:PORT, such as 10.0.0.5:7070, and not {value!r}", param, ctx)
        try:
            host.encode("idna")
        except UnicodeError:
            self.fail(f"{host!r} is not a host's name", param, ctx)
        return Address(host, int(port))


class _Name(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    name = "name"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if not (0 < len(name := str(value).strip()) <= MAX_NAME_LENGTH and name.isprintable()):
            self.fail(f"write a name of 1 to {MAX_NAME_LENGTH} printable characters", param, ctx)
        return name


ADDRESS, NAME = _HostAndPort(), _Name()

token_file_option = click.option(
    "--token-file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help=f"A file with the secret that the supervisor and its agents share.  [default: ${TOKEN_VARIABLE}]",
)


def take_token(file: Path | None) -> str:
    """Also removes the variable, so that no script inherits it and prints it with the rest of its environment."""
    token = os.environ.pop(TOKEN_VARIABLE, "")
    if file:
        try:
            with file.open(encoding="utf-8-sig") as text:
                token = text.read(MAX_TOKEN_LENGTH + 1)
        except (OSError, UnicodeError) as error:
            reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
            raise click.UsageError(f"cannot read the token in {file}: {reason}") from None
    if not token.strip():
        where = f"{file} is empty" if file else f"set {TOKEN_VARIABLE} or give --token-file"
        raise click.UsageError(f"every host needs the same secret token: {where} (`openssl rand -hex 32` makes one)")
    if len(token) > MAX_TOKEN_LENGTH or not token.strip().isprintable():
        raise click.UsageError(f"the token must be one line of text, of at most {MAX_TOKEN_LENGTH} characters")
    return token.strip()
