"""Tokens that tell one holder of a lease from every other, and tell people where it runs."""

import os
import socket

OWNER_SIZE = 16


class Tokens:
    """One event loop's tokens. All start with the same random owner, and end in host and pid."""

    def __init__(self) -> None:
        self._form = b"%b%%x@%b:%d" % (
            os.urandom(OWNER_SIZE // 2).hex().encode(),
            socket.gethostname().replace("%", "").replace(" ", "").encode(),
            os.getpid(),
        )
        self._made = 0

    def new(self) -> bytes:
        self._made += 1
        return self._form % self._made


def place_of(token: bytes) -> str:
    return token.rpartition(b"@")[2].decode(errors="replace")
