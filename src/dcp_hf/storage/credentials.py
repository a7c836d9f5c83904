"""This module keeps the credentials in a URL and in `storage_options` out of every message."""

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
# This matches the secret in an Azure connection string or a shared access signature.
_AZURE_SECRET = re.compile(r"(?i)(?:AccountKey|\bsig)=([^;&\s'\"]+)")
# Replacing shorter values, such as gcsfs's token="anon", would only garble messages.
_SHORTEST = 6


class UrlParts(NamedTuple):
    """A `UrlParts` is a URL taken apart.

    Attributes:
        bare: The URL without its user and its query, which is safe to show.
        user: What came before the `@`, as in `name:password`.
    """

    bare: str
    user: str
    query: str


def split(url: str) -> UrlParts:
    """Separates the parts of a URL that may be credentials from the rest."""
    user = _USER.search(url)
    rest = _USER.sub("", url)
    if rest.lower().startswith(("http://", "https://")) or _QUERY.search(rest):
        rest, _, query = rest.partition("?")
    else:
        query = ""
    return UrlParts(rest, user[0][:-1] if user else "", query)


def secrets_of(url: str, options: Mapping[str, object]) -> list[str]:
    """Returns every string that may be a credential, longest first, since one may hold another."""
    _, user, query = split(url)
    candidates = [user, *user.split(":", 1), query]
    candidates += (field.partition("=")[2] for field in query.split("&"))
    candidates += (*_secret_values(options, secret=False), *(os.getenv(v, "") for v in _VARIABLES))
    candidates += [secret for text in candidates for secret in _AZURE_SECRET.findall(text)]
    # A server may echo `Bearer <token>` without its first word.
    forms = {form for text in candidates for form in (text, unquote(text), text.rpartition(" ")[2])}
    return sorted((form for form in forms if len(form) >= _SHORTEST), key=len, reverse=True)


def scrub(text: str, secrets: Iterable[str] = ()) -> str:
    """Hides the secrets in a text. It strips every URL too, since a redirect may be signed."""
    for secret in secrets:
        text = text.replace(secret, "***")
    text = _QUERY.sub("", _WEB_QUERY.sub(r"\1", _USER.sub("", text)))
    return _AZURE_SECRET.sub("***", text)


def _secret_values(value: object, *, secret: bool) -> Iterator[str]:
    """Yields the values, at any depth, whose option has a name that suggests a secret."""
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _secret_values(inner, secret=secret or bool(_SECRET_OPTION.search(str(key))))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _secret_values(inner, secret=secret)
    elif secret and isinstance(value, str | bytes):
        # An encryption key may be bytes, and is sent in base64.
        raw = os.fsencode(value)
        yield from (os.fsdecode(raw), repr(raw)[2:-1], base64.b64encode(raw).decode())
    elif isinstance(value, str):
        yield from split(value).user.split(":", 1)
