"""The settings that change the whole Python process. Every use of them in orgpipes goes through here."""

import atexit
import gc
import sys


def collect_garbage_rarely() -> None:
    """Suit a command that builds many objects and keeps most of them.

    At Python's own pace, collecting takes half of such a command's CPU time.
    """
    gc.set_threshold(200_000, 2)
    atexit.register(gc.freeze)  # or Python would still search everything for garbage as it exits


def never_collect_garbage() -> None:
    """Suit a short command that needs everything it reads until it ends."""
    gc.disable()
    atexit.register(gc.freeze)


def collect_old_garbage_only_when_asked() -> None:
    """Leave full collections to `collect_garbage_now`, so that a service can choose their moment.

    A full collection stops every thread: for half a second when 10,000 orgs are in memory.
    """
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 1_000_000_000)


def collect_garbage_now() -> None:
    gc.collect()


def switch_threads_quickly() -> None:
    """Let a thread that has waited for the network run within 1 ms, not 5, while another one is busy."""
    sys.setswitchinterval(0.001)


def skip_the_command_line_of_httpx() -> None:
    """httpx imports its own command line, with rich and click, unless that import fails. It takes 0.1 s."""
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
