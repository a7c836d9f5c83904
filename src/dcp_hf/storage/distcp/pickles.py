"""This module reads a pickle as data, without Python's unpickler. It imports and calls nothing.

A name in the file becomes a `Name`, and a call or an instance becomes a `Record` of its arguments.
"""

import pickletools
from collections.abc import Callable
from typing import Any, NamedTuple

from dcp_hf.errors import Error

# A chunk of a checkpoint takes some 30, so this is room for a million of them.
MAX_OBJECTS = 40_000_000

_LITERALS = {
    *("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "NONE"),
    *("SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8", "SHORT_BINBYTES", "BINBYTES", "BINBYTES8"),
    *("SHORT_BINSTRING", "BINSTRING", "BYTEARRAY8"),
}
_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_CALLS = {"REDUCE": 2, "NEWOBJ": 2, "NEWOBJ_EX": 3}
PERSISTENT = "persistent"
# Code that reads a file which is not as expected raises one of these.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError)


class Name(NamedTuple):
    """A `Name` is a global that a pickle names, such as a class or a function."""

    text: str


class Record:
    """A `Record` is a call or an instance in a pickle. It is equal only to itself.

    Attributes:
        state: What `__setstate__` would be given.
        items: The items, if the instance is of a subclass of dict.
    """

    __slots__ = ("arguments", "items", "name", "state")

    def __init__(self, name: str, arguments: Any) -> None:
        self.name, self.arguments = name, arguments
        self.state: Any = None
        self.items: dict[Any, Any] | None = None


class Refused(Error):
    """`Refused` means that a pickle has a name or an instruction that is not allowed."""


def unpickled(content: bytes, allowed: Callable[[str], bool], where: object) -> Any:
    """Returns a pickle's content, in which only `allowed` names may occur. `where` is its file."""
    machine = _Interpreter(allowed, where)
    try:
        return machine.run(content)
    except MALFORMED:
        raise damaged(where, "its pickle is cut short or malformed") from None


def damaged(where: object, cause: str) -> Error:
    """Returns the error for a file that is not as its format demands."""
    return Error(f"{where} is damaged: {cause}. Fetch it again.")


class _Interpreter:
    """An `_Interpreter` carries out those of pickle's instructions that checkpoints use."""

    def __init__(self, allowed: Callable[[str], bool], where: object) -> None:
        self._allowed, self._where = allowed, where
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._steps = 0

    def run(self, content: bytes) -> Any:
        stack, memo = self._stack, dict[Any, Any]()
        for opcode, argument, _ in pickletools.genops(content):
            code = opcode.name
            if code in _LITERALS:
                stack.append(argument)
            elif code in ("BINGET", "LONG_BINGET"):
                stack.append(memo[argument])
            elif code == "MEMOIZE":
                memo[len(memo)] = stack[-1]
            elif code in ("BINPUT", "LONG_BINPUT"):
                memo[argument] = stack[-1]
            elif code == "MARK":
                self._marks.append(len(stack))
            else:
                self._step(code, argument)
            if max(self._steps, len(stack), len(memo), len(self._marks)) > MAX_OBJECTS:
                raise Error(
                    f"{self._where} holds more than the limit of {MAX_OBJECTS:,} objects: save "
                    "the model without its optimizer."
                )
        return stack.pop()

    def _step(self, code: str, argument: Any) -> None:
        stack = self._stack
        self._steps += 1
        if code in _TUPLES:
            stack.append(tuple(self._pop(_TUPLES[code])))
        elif code in _CALLS:
            called, arguments, *_ = self._pop(_CALLS[code])
            stack.append(Record(called.text if type(called) is Name else "", arguments))
        elif code == "EMPTY_DICT":
            stack.append({})
        elif code in ("SETITEM", "SETITEMS"):
            self._set(self._pop(2 if code == "SETITEM" else None))
        elif code == "BUILD":
            state = stack.pop()
            stack[-1].state = state
        elif code in ("EMPTY_LIST", "EMPTY_SET"):
            stack.append([])
        elif code in ("APPEND", "APPENDS", "ADDITEMS"):
            items = self._pop(1 if code == "APPEND" else None)
            if type(stack[-1]) is not Record:
                stack[-1].extend(items)
        elif code in ("TUPLE", "FROZENSET"):
            stack.append(tuple(self._pop(None)))
        elif code in ("NEWTRUE", "NEWFALSE"):
            stack.append(code == "NEWTRUE")
        elif code in ("GLOBAL", "STACK_GLOBAL"):
            stack.append(self._name(argument.split(" ") if argument else self._pop(2)))
        elif code == "BINPERSID":
            stack.append(Record(PERSISTENT, stack.pop()))
        elif code in ("POP", "POP_MARK"):
            self._pop(1 if code == "POP" else None)
        elif code not in ("PROTO", "FRAME", "STOP"):
            raise Refused(
                f"{self._where} has a pickle with the instruction {code}, which no checkpoint "
                "needs. Nothing was run: do not trust this checkpoint."
            )

    def _pop(self, count: int | None) -> list[Any]:
        """Pops the last `count` items of the stack, or with None all since the last mark."""
        start = self._marks.pop() if count is None else len(self._stack) - count
        if not 0 <= start <= len(self._stack):
            raise IndexError(start)
        taken = self._stack[start:]
        del self._stack[start:]
        return taken

    def _set(self, pairs: list[Any]) -> None:
        target = self._stack[-1]
        if type(target) is Record:
            target.items = target.items or {}
            target = target.items
        if type(target) is not dict:
            raise TypeError(type(target))
        for key, value in zip(pairs[::2], pairs[1::2], strict=True):
            # Other keys can be made to collide, or to take forever to hash.
            target[key if type(key) in (str, Record) else Record("", key)] = value

    def _name(self, parts: list[str]) -> Name:
        text = ".".join(part[:200] for part in parts)
        if not self._allowed(text):
            raise Refused(
                f"{self._where} has a pickle that names {text}, which is not expected there. "
                "Nothing was run: do not trust this checkpoint unless you know why it does."
            )
        return Name(text)
