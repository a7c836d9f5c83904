"""This module runs Azurite, the emulator of Azure Blob Storage, and reaches it without dcp_hf."""

import base64
import os
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

from harness import stores

ACCOUNT = "dummyaccount"
KEY = base64.b64encode(stores.SECRET.encode()).decode()


def connection_string(port, credential=f"AccountName={ACCOUNT};AccountKey={KEY}"):
    """Returns a connection string, which is adlfs's only way to a plain HTTP endpoint."""
    return f"BlobEndpoint=http://127.0.0.1:{port}/{ACCOUNT};{credential}"


def sas(permissions="rwdlac"):
    """Returns a shared access signature for the account, as a query string."""
    from azure.storage.blob import generate_account_sas

    return generate_account_sas(ACCOUNT, KEY, "sco", permissions, datetime.now(UTC) + timedelta(1))


class Client:
    """A `Client` has what `Place` needs to fill and inspect the container."""

    _services = {}  # noqa: RUF012  (by process too, since connections do not survive a fork)

    def __init__(self, port):
        from azure.storage.blob import BlobServiceClient

        if (os.getpid(), port) not in self._services:
            self._services[os.getpid(), port] = BlobServiceClient.from_connection_string(
                connection_string(port), retry_total=0, use_env_settings=False
            )
        self.service = self._services[os.getpid(), port]
        self.container = self.service.get_container_client(stores.BUCKET)

    def put(self, key, data):
        self.container.upload_blob(key, bytes(data), overwrite=True)

    def get(self, key):
        return self.container.download_blob(key).readall()

    def delete(self, key):
        self.container.delete_blob(key)

    def sizes(self, start):
        return [(blob.name, blob.size) for blob in self.container.list_blobs(start)]

    def uploads(self, start):
        """Returns the blobs that consist of uncommitted blocks, which have no upload id."""
        everything = self.container.list_blobs(start, include=["uncommittedblobs"])
        names = {blob.name for blob in everything} - dict(self.sizes(start)).keys()
        return [(name, None) for name in names]

    def abort(self, key, upload):
        self.delete(key)


@contextmanager
def serve():
    """Yields the root of an empty container in Azurite, which checks signatures and conditions."""
    command = ["azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", "{port}", "--silent"]
    command += ["--disableTelemetry", "--inMemoryPersistence", "--blobKeepAliveTimeout", "600"]
    # The SDK is often newer than the emulator.
    command += ["--skipApiVersionCheck"]
    health, accounts = f"/{ACCOUNT}?comp=list&{sas()}", f"{ACCOUNT}:{KEY}"
    with stores._serve("azure", command, health, AZURITE_ACCOUNTS=accounts) as root:
        Client(root.port).container.create_container()
        yield root
