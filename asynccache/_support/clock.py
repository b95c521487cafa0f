"""The clock for everything that outlasts a call."""

import sys
import time
from collections.abc import Callable
from functools import partial

# Test tools such as freezegun replace `time.monotonic` wherever a module has imported it. A
# reading taken under them would put deadlines decades away, long after the test has ended.
monotonic: Callable[[], float]
if sys.platform == "win32":
    monotonic = partial(time.monotonic)
else:
    monotonic = partial(time.clock_gettime, time.CLOCK_MONOTONIC)
