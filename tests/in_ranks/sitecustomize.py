"""Imported by each process of a job of several ranks, to keep it from a fault of torch's.

After a collective has returned, a thread of gloo still takes the GIL to drop its tensors. If Python is ending by then,
the process aborts. A barrier does not prevent that, and destroy_process_group() joins those threads only if nothing
else holds the group, as the frameworks do. So the exit first waits until they sleep, and then goes on as usual.

With GLOO_MUST_END set, it is an error that they are still there.
"""

import atexit
import contextlib
import os
import re
import time
from pathlib import Path


def gloo_threads():
    """The state of each, and how often it has left a core."""
    found = []
    for thread in sorted(os.listdir("/proc/self/task")):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # It has just ended.
            status = Path(f"/proc/self/task/{thread}/status").read_text()
            if status.startswith("Name:\tpt_gloo_runloop"):
                found.append(re.findall(r"(?:State|ctxt_switches):\t(\w+)", status))
    return found


@atexit.register
def wait_for_gloo():
    before = None
    while (threads := gloo_threads()) and (threads != before or any(state != "S" for state, *_ in threads)):
        before = threads
        time.sleep(0.02)  # One that slept only for want of the GIL now wakes.
    if threads and os.environ.get("GLOO_MUST_END"):
        os.write(2, b"the process group outlives the script, which may therefore abort as it exits\n")
        os._exit(1)
