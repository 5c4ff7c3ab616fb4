"""A client of Miles' cell API. Each call has one deadline for the whole reply, however slowly it arrives."""

import asyncio
import json
from typing import Any
from urllib.parse import quote

import aiohttp
from yarl import URL

from elastic_fsm.machine.healing import STOPPED, ObservedHealth
from elastic_fsm.policy.model import Policy

MAX_REPLY_BYTES = 64 * 2**20

_PATH = "/api/v1/cells"


class CellError(Exception):
    """The server answered with an error, or with something other than the cell API."""


class CellApi:
    """The `SliceBackend` for a Miles control server."""

    def __init__(self, url: str, policy: Policy) -> None:
        """`url` names the server, with or without the API's path."""
        try:
            server = URL(url)
        except ValueError:
            server = URL()
        if server.scheme not in ("http", "https") or not server.host:
            raise ValueError("the cells' URL must begin with http:// or https://, and name a host")
        self._server = server
        self._path = server.raw_path.rstrip("/").removesuffix(_PATH) + _PATH
        self._policy = policy

    def __str__(self) -> str:
        """The API's URL, without any password or token."""
        return str(self._server.origin().with_path(self._path, encoded=True))

    def health(self) -> dict[str, ObservedHealth]:
        reply = self._request("GET", self._path, None, self._policy.slices.probe_timeout)
        try:
            items = json.loads(reply)["items"]
        except (ValueError, RecursionError, KeyError, TypeError):
            items = None
        if not isinstance(items, list):
            raise CellError(f"the reply is not a list of cells: {reply[:80]!r}")
        named = [(_get(item, "metadata", "name"), item) for item in items]
        return {name: _health_of(item) for name, item in named if isinstance(name, str) and name}

    def suspend(self, name: str) -> None:
        self._patch(name, suspend=True)

    def resume(self, name: str) -> None:
        self._patch(name, suspend=False)

    def _patch(self, name: str, suspend: bool) -> None:
        # A name of only dots would be read as a relative path.
        segment = quote(name, safe="") if name.strip(".") else "%2E" * len(name)
        self._request("PATCH", f"{self._path}/{segment}", {"spec": {"suspend": suspend}}, self._policy.healing.timeout)

    def _request(self, method: str, path: str, body: object, seconds: float) -> bytes:
        url = self._server.with_path(path, encoded=True).with_query(self._server.query)
        try:
            return asyncio.run(asyncio.wait_for(_exchange(method, url, body), min(seconds, 1e9)))
        except TimeoutError:
            raise TimeoutError(f"no whole reply within {seconds:g}s") from None
        except aiohttp.ClientResponseError as error:  # its own message would show the URL's password or token
            raise CellError(f"the reply is not HTTP: {error.message}") from None


async def _exchange(method: str, url: URL, body: object) -> bytes:
    async with (
        aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session,
        session.request(method, url, json=body, allow_redirects=False) as response,
    ):
        reply = bytearray()
        async for chunk in response.content.iter_any():
            reply += chunk
            if len(reply) > MAX_REPLY_BYTES:
                raise CellError(f"the reply is over {MAX_REPLY_BYTES >> 20} MiB")
        if not 200 <= response.status < 300:
            raise CellError(f"HTTP {response.status}: {reply[:200].decode(errors='replace')}")
        return bytes(reply)


def _health_of(cell: Any) -> ObservedHealth:
    # `spec.suspend` reports a state, not a wish: Miles also sets it when it stops a cell that has crashed.
    if _get(cell, "spec", "suspend") is True or _get(cell, "status", "phase") == "Suspended":
        return STOPPED
    conditions = _get(cell, "status", "conditions")
    if not isinstance(conditions, list):
        return None
    statuses = [condition.get("status") for condition in conditions if _get(condition, "type") == "Healthy"]
    if "False" in statuses:
        return False
    return True if statuses and all(status == "True" for status in statuses) else None


def _get(value: Any, *keys: str) -> Any:
    """`value[key][key]...`, or None where the reply has another shape."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
