"""Tells whether a tokenizer that a folder already holds can belong to the weights being saved."""

import json
import re
from collections.abc import Callable, Collection
from contextlib import suppress

# Files that list the tokens, in the order in which they are tried.
_LISTS = ("tokenizer.json", "vocab.json", "vocab.txt")
# Reserved tokens are often renamed for a fine-tune, so the two need not agree on all.
_AGREEING = 0.9
_ID = re.compile(rb'"id":\s*([0-9]{1,9})\b')

Read = Callable[[str], bytes]


def extends(names: Collection[str], own: Read, source: Read) -> bool | None:
    """Whether the folder's tokenizer has all of the source's ids, with the same meanings.

    Args:
        names: The vocabulary files that both have.

    Returns:
        None if the files cannot be compared.
    """
    for name in (name for name in _LISTS if name in names):
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            ours, theirs = _tokens(name, own(name)), _tokens(name, source(name))
            agreeing = sum(ours.get(number) == token for number, token in theirs.items())
            return theirs.keys() <= ours.keys() and agreeing >= _AGREEING * len(theirs)
    return None


def rows_needed(tokenizer_json: bytes) -> int:
    """One more than the highest id of an added token, found without parsing the vocabulary."""
    added = tokenizer_json.partition(b'"normalizer"')[0]
    return max(map(int, _ID.findall(added)), default=-1) + 1


def _tokens(name: str, content: bytes) -> dict[int, str]:
    if name == "vocab.txt":
        return dict(enumerate(content.decode().splitlines()))
    parsed = json.loads(content)
    if name == "vocab.json":
        return {number: token for token, number in parsed.items()}
    vocabulary = parsed["model"]["vocab"]
    if isinstance(vocabulary, list):
        tokens = {number: entry[0] for number, entry in enumerate(vocabulary)}
    else:
        tokens = {number: token for token, number in vocabulary.items()}
    return tokens | {each["id"]: each["content"] for each in parsed.get("added_tokens") or ()}
