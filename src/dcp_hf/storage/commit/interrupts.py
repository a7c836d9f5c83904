"""Keeps Ctrl-C from stranding a save on the rank that has to clear it up.

An exception from one of a save's steps reaches all ranks. One that is raised between two steps,
while the rank waits for the others, leaves them waiting and the files behind. So the first Ctrl-C
is put off until the next step. A second one is raised at once.
"""

import signal
import sys
import threading
from dataclasses import dataclass
from traceback import walk_stack
from types import FrameType

# The function of DCP's that calls all the steps of a save.
DCP_SAVE = "_save_state_dict"


@dataclass
class _Deferral:
    """A handler of SIGINT that only takes note, for as long as the call in `frame` lasts."""

    frame: FrameType
    pending: bool = False

    def __call__(self, number: int, current: FrameType | None) -> None:
        if self.pending or not any(frame is self.frame for frame, _ in walk_stack(current)):
            signal.signal(signal.SIGINT, signal.default_int_handler)
            raise KeyboardInterrupt
        self.pending = True


def defer(within: str) -> None:
    """Puts off Ctrl-C until `deliver`, or until the calling function of that name has ended.

    It does nothing outside the main thread, or if the program handles SIGINT itself.
    """
    handler = signal.getsignal(signal.SIGINT)
    if _in_main_thread() and handler is signal.default_int_handler:
        callers = (frame for frame, _ in walk_stack(sys._getframe()))
        if frame := next((each for each in callers if each.f_code.co_name == within), None):
            signal.signal(signal.SIGINT, _Deferral(frame))


def deliver() -> None:
    """Raises a Ctrl-C that has been put off."""
    if _in_main_thread() and isinstance(handler := signal.getsignal(signal.SIGINT), _Deferral):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if handler.pending:
            raise KeyboardInterrupt


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
