"""Finds the credentials in a URL and in `storage_options`, to keep them out of every message."""

import base64
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple
from urllib.parse import unquote

# Secret keys hold slashes, which people forget to escape. A port tells a host from a user.
_PASSWORD = r"[^/?#\s:]*:(?!:|//)(?:[^/?#\s]*|(?![0-9]*/)[^@:\s]*)"
# Elsewhere a lone name before `@` is a container or a repository, and `?` may be part of a name.
_USER = re.compile(
    rf"(?i)(?:(?<=://){_PASSWORD}|(?:(?<=http://)|(?<=https://))[^/?#\s]*"
    # A bucket has no port.
    r"|(?:(?<=s3://)|(?<=s3a://)|(?<=gs://)|(?<=gcs://))[^/?#\s:]*:(?!:)[^@:\s]*)@"
)
_QUERY = re.compile(r"\?[\w.%-]+=[^\s'\"]*")
_WEB_QUERY = re.compile(r"(?i)(https?://[^\s?'\"]*)\?[^\s'\"]*")

_SECRET_OPTION = re.compile("(?i)key|secret|token|pass|auth|cred|cookie|header|param|connection")
_VARIABLES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AZURE_STORAGE_ACCOUNT_KEY",
    "AZURE_STORAGE_CLIENT_SECRET",
    "AZURE_STORAGE_CONNECTION_STRING",
    "AZURE_STORAGE_SAS_TOKEN",
    "HF_TOKEN",
)
# In an Azure connection string, or a shared access signature.
_AZURE_SECRET = re.compile(r"(?i)(?:AccountKey|\bsig)=([^;&\s'\"]+)")
# Replacing shorter values, such as gcsfs's token="anon", would only garble messages.
_SHORTEST = 6


class Parts(NamedTuple):
    bare: str
    # As in `name:password`.
    user: str
    query: str


def split(url: str) -> Parts:
    user = _USER.search(url)
    rest = _USER.sub("", url)
    if rest.lower().startswith(("http://", "https://")) or _QUERY.search(rest):
        rest, _, query = rest.partition("?")
    else:
        query = ""
    return Parts(rest, user[0][:-1] if user else "", query)


def secrets_of(url: str, options: Mapping[str, object]) -> list[str]:
    """Longest first, since one may hold another."""
    _, user, query = split(url)
    found = [user, *user.split(":", 1), query]
    found += (field.partition("=")[2] for field in query.split("&"))
    found += (*_secret_values(options, secret=False), *(os.getenv(v, "") for v in _VARIABLES))
    found += [secret for each in found for secret in _AZURE_SECRET.findall(each)]
    # A server may echo `Bearer <token>` without its first word.
    forms = {form for each in found for form in (each, unquote(each), each.rpartition(" ")[2])}
    return sorted((form for form in forms if len(form) >= _SHORTEST), key=len, reverse=True)


def scrub(text: str, secrets: Iterable[str] = ()) -> str:
    """Also strips every URL in the text, since a redirect may lead to a signed one."""
    for secret in secrets:
        text = text.replace(secret, "***")
    text = _QUERY.sub("", _WEB_QUERY.sub(r"\1", _USER.sub("", text)))
    return _AZURE_SECRET.sub("***", text)


def _secret_values(value: object, *, secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, each in value.items():
            yield from _secret_values(each, secret=secret or bool(_SECRET_OPTION.search(str(key))))
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _secret_values(each, secret=secret)
    elif secret and isinstance(value, str | bytes):
        # An encryption key may be bytes, and is sent in base64.
        raw = os.fsencode(value)
        yield from (os.fsdecode(raw), repr(raw)[2:-1], base64.b64encode(raw).decode())
    elif isinstance(value, str):
        yield from split(value).user.split(":", 1)
