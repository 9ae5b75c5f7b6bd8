"""API keys and their scopes."""

import base64
import hashlib
import os
from contextlib import suppress

from starlette.exceptions import HTTPException
from starlette.requests import Request

from firstlight.home import Home

SCOPES = ("serve", "write", "read", "admin")


class Keys:
    """Each line of the home's `keys/SCOPE` is a key. `admin` includes the other scopes.

    Keys are looked up by their digests, so the time that a lookup takes says nothing about any key.
    """

    def __init__(self, home: Home) -> None:
        self._folder = home.path / "keys"
        self._scopes: dict[bytes, set[str]] = {}
        self.reload()

    def reload(self) -> None:
        listed = [("admin", os.environ.get("FIRSTLIGHT_API_KEY", ""))]
        for scope in SCOPES:
            with suppress(FileNotFoundError):
                listed += [(scope, line) for line in (self._folder / scope).read_text("utf-8-sig").splitlines()]
        scopes: dict[bytes, set[str]] = {}
        for scope, key in listed:
            if key.strip():
                scopes.setdefault(_digest(key.strip().encode()), set()).update(SCOPES if scope == "admin" else [scope])
        self._scopes = scopes

    def require(self, request: Request, scope: str, *, page: bool = False) -> None:
        """On a read-only `page`, a browser may send the key as the password of Basic authentication."""
        scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
        key = credentials.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        if page and scheme.lower() == "basic":
            with suppress(ValueError):
                key = base64.b64decode(credentials).partition(b":")[2]
        held = self._scopes.get(_digest(key))
        if held is None:
            challenge = {"WWW-Authenticate": 'Basic realm="Firstlight"' if page else "Bearer"}
            raise HTTPException(401, "Send a valid key as `Authorization: Bearer KEY`.", challenge)
        if scope not in held:
            raise HTTPException(403, f"This route needs a key with the scope `{scope}`.")


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
