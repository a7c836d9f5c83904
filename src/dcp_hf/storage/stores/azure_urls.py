"""This module opens an Azure URL with adlfs, which supplies the credentials and the endpoint.

adlfs's own parser is not used. It cuts a name at `#`, takes a shared access signature for part of
the name, and ignores the account in a URL if the environment has a connection string.
"""

import os
import re
import weakref
from collections.abc import Mapping
from typing import Any

import fsspec

_HOST = re.compile(r"([a-z0-9-]+)\.(?:dfs|blob)\.(.+)")
# A token is sent to the URL's host only if that is Microsoft's.
_CLOUDS = ("core.windows.net", "core.chinacloudapi.cn", "core.usgovcloudapi.net")
_opened: set[Any] = set()


def open_filesystem(
    label: str, user: str, query: str, options: Mapping[str, Any]
) -> tuple[Any, str]:
    """Returns the file system and the URL's `container/path`, or raises `ValueError`.

    Args:
        label: `az://container/path`, `az://container@account.dfs.core.windows.net/path` or
            `az://account.dfs.core.windows.net/container/path`, with any of Azure's schemes.
        user: The URL's `name:password`, which Azure's URLs do not have.
        query: The URL's query string, which must be a shared access signature if there is one.
    """
    authority, _, path = label.partition("://")[2].partition("/")
    container, _, host = authority.rpartition("@")
    options, named = dict(options), _HOST.fullmatch(host.lower())
    if user:
        raise ValueError("an Azure URL cannot hold a key: pass account_name and account_key")
    if container and not named:
        raise ValueError(f"{host} is not of the form account.dfs.core.windows.net")
    root = "/".join(filter(None, (container if named else host, path)))
    # The SDK's HTTP client would resolve the dots, and Azure takes a backslash for a slash.
    if {"", ".", ".."}.intersection(root.split("/")) or "\\" in root:
        raise ValueError("it needs a container, and a path without `//`, `.`, `..` or a backslash")
    if query:
        if not re.search("(?:^|&)sig=", query):
            raise ValueError("its query string is not a shared access signature")
        options.setdefault("sas_token", query)
    if named:
        options = _with_account(named[1], named[2], options)

    filesystem = fsspec.filesystem("az", **options)
    _opened.add(filesystem)
    wanted, reached = options.get("account_name"), filesystem.service_client.account_name
    if filesystem.connection_string and wanted and reached and wanted != reached:
        source = "connection_string"
        source = source if options.get(source) else "AZURE_STORAGE_CONNECTION_STRING"
        raise ValueError(f"{source} is for the account {reached}, not {wanted}: remove it")
    return filesystem, root


def _with_account(account: str, cloud: str, options: dict[str, Any]) -> dict[str, Any]:
    if (given := options.get("account_name") or account) != account:
        raise ValueError(f"it names the account {account}, but account_name is {given}")
    host = f"{account}.blob.{cloud}"
    connection = options.get("connection_string") or os.getenv("AZURE_STORAGE_CONNECTION_STRING")
    if cloud not in _CLOUDS and not connection and not options.get("account_host"):
        raise ValueError(
            f'{cloud} is not a known Azure cloud: to use it, set account_host="{host}"'
        )
    return options | {"account_name": account, "account_host": options.get("account_host") or host}


def _detach_finalizers() -> None:
    """Lets a forked child exit. adlfs would wait there for the parent's event loop to close it."""
    for filesystem in _opened:
        for reference in weakref.getweakrefs(filesystem):
            if isinstance(reference.__callback__, weakref.finalize):
                reference.__callback__.detach()


os.register_at_fork(after_in_child=_detach_finalizers)
