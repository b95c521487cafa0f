"""Last work in a process that leaves by `os._exit`, and so skips `atexit`.

The children of RQ, Celery and `multiprocessing` all do. Python has no hook for it, and a child may
import this library only after the fork, so the function is wrapped in every process.
"""

import functools
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn


@functools.cache
def before_hard_exit(work: Callable[[], object], patience: Callable[[], float]) -> None:
    """Have `os._exit` first give `work` so many seconds. With none, it leaves at once."""
    leave = os._exit

    @functools.wraps(leave)
    def _exit(status: int) -> NoReturn:
        with suppress(BaseException):
            if seconds := patience():
                # Elsewhere, since a signal handler may have interrupted the holder of a lock.
                thread = threading.Thread(target=work, name="asynccache-exit", daemon=True)
                thread.start()
                thread.join(seconds)
        leave(status)

    os._exit = _exit
