"""Defers Ctrl-C on the coordinating rank, so that its transaction is published or aborted.

An exception from one of a save's steps reaches all ranks. One that is raised between two steps,
while the rank waits for the others, would leave them waiting and the files behind. So the first
Ctrl-C is deferred until the next step. A second one is raised at once.
"""

import signal
import sys
import threading
from dataclasses import dataclass
from traceback import walk_stack
from types import FrameType

# The name of the function in DCP that calls all the steps of a save.
DCP_SAVE = "_save_state_dict"


@dataclass
class _Deferral:
    """A SIGINT handler that only notes the signal, for as long as the call in `frame` lasts."""

    frame: FrameType
    pending: bool = False

    def __call__(self, number: int, current: FrameType | None) -> None:
        if self.pending or not any(frame is self.frame for frame, _ in walk_stack(current)):
            signal.signal(signal.SIGINT, signal.default_int_handler)
            raise KeyboardInterrupt
        self.pending = True


def defer(within: str) -> None:
    """Defers Ctrl-C until `deliver`, or until the calling function named `within` has returned.

    It does nothing outside the main thread, or if the program handles SIGINT itself.
    """
    handler = signal.getsignal(signal.SIGINT)
    if _in_main_thread() and handler is signal.default_int_handler:
        callers = (frame for frame, _ in walk_stack(sys._getframe()))
        if frame := next((caller for caller in callers if caller.f_code.co_name == within), None):
            signal.signal(signal.SIGINT, _Deferral(frame))


def deliver() -> None:
    """Raises a Ctrl-C that has been deferred, and restores the default handler."""
    if _in_main_thread() and isinstance(handler := signal.getsignal(signal.SIGINT), _Deferral):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if handler.pending:
            raise KeyboardInterrupt


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
