"""Counts a tokenizer's tokens from its JSON files, without a tokenizer library."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from dcp_hf.errors import Error
from dcp_hf.saving.cache import Recent
from dcp_hf.storage.files import parse_object

_FILES = ("tokenizer.json", "tokenizer_config.json", "added_tokens.json")
# These stand for an image's or a sound's features, which take their place before the embedding is
# read. They need no row, and Gemma 3's has none.
_PLACEHOLDERS = ("image_token", "audio_token", "video_token")

# A large tokenizer takes longer to parse than a small model takes to save.
_SIZES = Recent[int]()


def tokenizer_size(read: Callable[[str], bytes | None]) -> int:
    """Returns the highest token id plus one. `read` gives a file's content, or None if absent."""
    files = {name: content for name in _FILES if (content := read(name))}
    key = sorted((name, hashlib.sha256(content).digest()) for name, content in files.items())
    if (size := _SIZES.find(key)) is None:
        parsed: dict[str, Any] = {name: {} for name in _FILES}
        for name, content in files.items():
            # A damaged tokenizer counts no tokens, and must not cost a training run its weights.
            with suppress(Error):
                parsed[name] = parse_object(content, name)
        settings = parsed["tokenizer_config.json"]
        placeholders = [settings[name] for name in _PLACEHOLDERS if name in settings]
        ids = (n for token, n in _tokens(parsed) if type(n) is int and token not in placeholders)
        _SIZES.keep(key, size := max(ids, default=-1) + 1)
    return size


def _tokens(files: Mapping[str, Any]) -> Iterator[tuple[object, object]]:
    """Yields each token with its id."""
    yield from files["added_tokens.json"].items()
    match files["tokenizer_config.json"]:
        case {"added_tokens_decoder": dict(added)}:
            for number, token in added.items():
                if number.isdecimal() and len(number) < 10 and isinstance(token, dict):
                    yield token.get("content"), int(number)
    match files["tokenizer.json"]:
        case {"added_tokens": list(tokens)}:
            yield from ((t.get("content"), t.get("id")) for t in tokens if isinstance(t, dict))
    match files["tokenizer.json"]:
        case {"model": {"vocab": dict(vocabulary)}}:
            yield from vocabulary.items()
        case {"model": {"vocab": list(pieces)}}:
            yield None, len(pieces) - 1
