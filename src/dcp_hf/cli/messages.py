"""This module rewrites the library's messages to name flags in place of Python arguments."""

import re
from collections.abc import Iterable, Mapping

_PHRASES = {
    "HFWriter saves": "A conversion writes",
    "in storage_options": "in the environment",
    "storage_options": "the credentials in the environment",
}
# These arguments' names are also ordinary words, so their context decides.
_ORDINARY = {
    *("dtype", "exclude", "help", "json", "layout", "norms", "overwrite", "revision", "save"),
    *("source", "store", "to", "variant", "verify", "layers", "experts"),
}
_BEFORE_ARGUMENT = re.compile(r"\b(?:[Gg]ive(?: as| an?)?|[Ll]eave(?: out)?|with a) $")
_AFTER_ARGUMENT = re.compile(r" (?:must be|is for|has no effect)")
_AMONG_OPTIONS = re.compile(r" layout has no (?:\w+ or )*$|\. It takes (?:\w+, )*$")

_VALUE = r"""=("[^"]*"|'[^']*'|[\w.-]*\w)"""
_READER_CALL = re.compile(rf"HFReader\(path, ((\w+){_VALUE})\)")
_PYTHON_CALL = r"\b(?:HF\w+|dcp\.\w+)\(.*\)"
# This matches a name that is not part of a path, a key, a flag or another call, with any value that
# is given to it.
_NAME = re.compile(rf"(?<![\w/.(\"'-])([a-z_]+)(?:{_VALUE}|(?![\w/=(\"'-]|\.\w))")


def with_flags(message: str, flags: Mapping[str, str], paths: Iterable[str]) -> str:
    """Returns `message` with each argument that `flags` has written as its flag.

    Indented lines list names from a checkpoint and stay as they are, as do the given `paths`.
    A remedy for which the command has no flag stays in Python.
    """
    literal = sorted({re.escape(path) for path in paths if path}, key=len, reverse=True)
    message = _READER_CALL.sub(lambda call: call[1] if call[2] in flags else call[0], message)
    kept = "|".join([r"^  .*", _PYTHON_CALL, *(rf"(?<!\w){path}(?!\w)" for path in literal)])
    parts = re.split(f"({kept})", message, flags=re.MULTILINE)
    parts[::2] = (_rewritten(part, flags) for part in parts[::2])
    return "".join(parts)


def _rewritten(text: str, flags: Mapping[str, str]) -> str:
    """Replaces the arguments in a part of a message that has no path, list or Python call."""

    def flag(match: re.Match[str]) -> str:
        name, value = match.groups()
        before, after = match.string[: match.start()], match.string[match.end() :]
        if name not in flags:
            return match[0]
        if value in ("True", "False"):
            given = flags[name].replace("--no-", "--")
            return given if value == "True" else given.replace("--", "--no-")
        if value is not None:
            return flags[name] + " " + value.strip("\"'")
        is_argument = (
            name not in _ORDINARY
            or _BEFORE_ARGUMENT.search(before)
            or (_AFTER_ARGUMENT.match(after) and name != "layout")
            or _AMONG_OPTIONS.search(before)
        )
        return flags[name] if is_argument else name

    for phrase, replacement in _PHRASES.items():
        text = text.replace(phrase, replacement)
    return _NAME.sub(flag, text)
