"""This module counts and compares the tokens in tokenizers' files, with no tokenizer library."""

import hashlib
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from dcp_hf.errors import Error
from dcp_hf.storage.files import parse_object
from dcp_hf.storage.side_files.search import TOKENIZER_CONFIG

# The files whose ids count toward a tokenizer's size.
_SIZE_FILES = ("tokenizer.json", TOKENIZER_CONFIG, "added_tokens.json")
# The files that list a whole vocabulary, in the order in which they are tried.
_VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "vocab.txt")
# These tokens stand for the features of an image or a sound, which take their place before the
# embedding is read. They need no row, and Gemma 3's has none.
_PLACEHOLDERS = ("image_token", "audio_token", "video_token")
# Reserved tokens are often renamed for a fine-tune, so only this share of the tokens must agree.
_AGREEING = 0.9
_ID = re.compile(rb'"id":\s*([0-9]{1,9})\b')

# The size of each tokenizer seen so far, by the digests of its files. A large tokenizer takes
# longer to parse than a small model takes to save.
_sizes: dict[tuple[tuple[str, bytes], ...], int] = {}


class _Tokens(NamedTuple):
    """A `_Tokens` has the tokens that one file lists, each after its id.

    A damaged file may have any values.
    """

    vocabulary: list[tuple[Any, Any]]
    added: list[tuple[Any, Any]]
    # The tokens that the file names as placeholders.
    placeholders: list[Any]

    def by_id(self) -> dict[int, Any]:
        return {n: token for n, token in (*self.vocabulary, *self.added) if type(n) is int}


def tokenizer_size(read: Callable[[str], bytes | None]) -> int:
    """Returns the highest token id plus one. `read` gives a file's content, or None if absent."""
    files = {name: content for name in _SIZE_FILES if (content := read(name))}
    key = tuple((name, hashlib.sha256(content).digest()) for name, content in files.items())
    if key not in _sizes:
        parsed = [_parse(name, content) for name, content in files.items()]
        placeholders = [token for file in parsed for token in file.placeholders]
        tokens = (pair for file in parsed for pair in (*file.vocabulary, *file.added))
        ids = (n for n, token in tokens if type(n) is int and token not in placeholders)
        _sizes[key] = max(ids, default=-1) + 1
    return _sizes[key]


def extends(
    names: Collection[str], read: Callable[[str], bytes], read_source: Callable[[str], bytes]
) -> bool | None:
    """Returns whether a tokenizer has all ids of the source's tokenizer, with the same meanings.

    Args:
        names: The vocabulary files that both have.

    Returns:
        None if the files cannot be compared.
    """
    for name in (name for name in _VOCABULARY_FILES if name in names):
        file, source_file = _parse(name, read(name)), _parse(name, read_source(name))
        if file.vocabulary and source_file.vocabulary:
            tokens, source = file.by_id(), source_file.by_id()
            agreeing = sum(tokens.get(number) == token for number, token in source.items())
            return source.keys() <= tokens.keys() and agreeing >= _AGREEING * len(source)
    return None


def rows_needed(tokenizer_json: bytes) -> int:
    """Returns the highest id of an added token plus one, without parsing the vocabulary."""
    added = tokenizer_json.partition(b'"normalizer"')[0]
    return max(map(int, _ID.findall(added)), default=-1) + 1


def _parse(name: str, content: bytes) -> _Tokens:
    """Returns the tokens in any of a tokenizer's files.

    A damaged file has none. It must not cost a training run its weights.
    """
    with suppress(Error, UnicodeDecodeError):
        if name == "vocab.txt":
            return _Tokens(list(enumerate(content.decode().splitlines())), [], [])
        fields = parse_object(content, name)
        if name == "tokenizer.json":
            return _parse_tokenizer_json(fields)
        if name == TOKENIZER_CONFIG:
            return _parse_settings(fields)
        return _Tokens(_pairs(fields), [], [])
    return _Tokens([], [], [])


def _parse_tokenizer_json(fields: Mapping[str, Any]) -> _Tokens:
    vocabulary, added = [], []
    match fields:
        case {"model": {"vocab": dict(ids)}}:
            vocabulary = _pairs(ids)
        case {"model": {"vocab": list(pieces)}}:
            # A Unigram model lists each token with its score.
            vocabulary = list(enumerate(p[0] if p and type(p) is list else p for p in pieces))
    if isinstance(tokens := fields.get("added_tokens"), list):
        added = [(t.get("id"), t.get("content")) for t in tokens if isinstance(t, dict)]
    return _Tokens(vocabulary, added, [])


def _parse_settings(fields: Mapping[str, Any]) -> _Tokens:
    decoder = fields.get("added_tokens_decoder")
    added = [
        (int(number), token.get("content"))
        for number, token in (decoder.items() if isinstance(decoder, dict) else ())
        if number.isdecimal() and len(number) < 10 and isinstance(token, dict)
    ]
    return _Tokens([], added, [fields[name] for name in _PLACEHOLDERS if name in fields])


def _pairs(ids: Mapping[str, Any]) -> list[tuple[Any, Any]]:
    return [(number, token) for token, number in ids.items()]
