"""The event loop of a thread that the library starts."""

import asyncio
import socket
from typing import Any

from asynccache._support.clock import monotonic


class OwnLoop(asyncio.SelectorEventLoop):
    def time(self) -> float:
        return monotonic()

    async def getaddrinfo(self, host: Any, port: Any, **hints: Any) -> Any:
        # The default uses a thread pool, which refuses work once the interpreter is exiting.
        return socket.getaddrinfo(host, port, **hints)
