"""This module starts object stores on loopback, which tests fill and inspect without dcp_hf.

Import this before any storage client, and before the first world: ranks get their environment
from the process that forks them, which keeps the one it started with.
"""

import json
import os
import shutil
import socket
import ssl
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from http.client import HTTPConnection, HTTPSConnection
from importlib import import_module
from pathlib import Path
from urllib.parse import quote

BUCKET, KEY, SECRET = "checkpoints", "dummy-key", "dummy-secret-of-the-tests"

# Bound but never listening, so a client that was given no endpoint is refused on this machine.
_nowhere = socket.socket()
_nowhere.bind(("127.0.0.1", 0))
os.environ.update(
    AWS_CONFIG_FILE=os.devnull,
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL=f"http://127.0.0.1:{_nowhere.getsockname()[1]}",
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
    GCSFS_NO_TELEMETRY="1",
    NO_GCE_CHECK="true",
    STORAGE_EMULATOR_HOST=f"http://127.0.0.1:{_nowhere.getsockname()[1]}",
)
for _name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3"):
    os.environ.pop(_name, None)
for _name in [name for name in os.environ if name.startswith("AZURE_")]:
    del os.environ[_name]
# adlfs prefers this to any account's name, so it looks for neither a host nor default credentials.
os.environ["AZURE_STORAGE_CONNECTION_STRING"] = (
    f"BlobEndpoint=http://127.0.0.1:{_nowhere.getsockname()[1]}/nowhere;"
    "SharedAccessSignature=sig=none"
)


@dataclass(frozen=True)
class Place:
    """A `Place` is a prefix in a bucket. Names are relative to it.

    Clients are sent to `port`, which may be a proxy's. The methods here go straight to
    `server_port`, so they meet no fault and appear in no log.
    """

    server: str
    port: int
    server_port: int
    prefix: str = ""
    # The server's own.
    folder: str = ""
    # The path of the certificate of a server that takes only TLS, which the proxy does not speak.
    certificate: str = ""

    def __truediv__(self, name):
        return replace(self, prefix=self.key(name))

    def fresh(self):
        return self / uuid.uuid4().hex[:12]

    def key(self, name):
        return f"{self.prefix}/{name}" if self.prefix else name

    @property
    def service(self):
        """Returns the name of the module of `harness.services` for this kind of store."""
        return self.server if self.server in ("gcs", "azure") else "s3"

    @property
    def scheme(self):
        return {"gcs": "gs", "azure": "az"}.get(self.server, "s3")

    @property
    def url(self):
        return f"{self.scheme}://{BUCKET}/{self.prefix}"

    @property
    def endpoint(self):
        return f"{'https' if self.certificate else 'http'}://127.0.0.1:{self.port}"

    @property
    def options(self):
        """Returns the `storage_options` that lead here."""
        if self.server == "gcs":
            return {"endpoint_url": self.endpoint, "token": "anon"}
        if self.server == "azure":
            return {"connection_string": _azurite().connection_string(self.port)}
        trust = {"client_kwargs": {"verify": self.certificate}} if self.certificate else {}
        return {"endpoint_url": self.endpoint, "key": KEY, "secret": SECRET, **trust}

    @property
    def environment(self):
        """Returns the variables that lead a new process here without `storage_options`."""
        if self.server == "gcs":
            return {"STORAGE_EMULATOR_HOST": self.endpoint, "FSSPEC_GS": json.dumps(self.options)}
        if self.server == "azure":
            return {"AZURE_STORAGE_CONNECTION_STRING": self.options["connection_string"]}
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
        }

    @property
    def _store(self):
        if self.server == "gcs":
            return _GCS(self.server_port)
        if self.server == "azure":
            return _azurite().Client(self.server_port)
        return _S3(self.server_port, self.certificate)

    def put(self, name, data):
        self._store.put(self.key(name), data)

    def get(self, name):
        return self._store.get(self.key(name))

    def delete(self, name):
        self._store.delete(self.key(name))

    def objects(self):
        """Returns the size of each object, by name."""
        start = self.key("")
        return {key[len(start) :]: size for key, size in sorted(self._store.sizes(start))}

    def unfinished(self):
        """Returns the name of each multipart upload that is neither completed nor aborted."""
        start = self.key("")
        return sorted(key[len(start) :] for key, _ in self._store.uploads(start))

    def upload(self, folder):
        for file in Path(folder).rglob("*"):
            if file.is_file():
                self.put(file.relative_to(folder).as_posix(), file.read_bytes())
        return self

    def download(self, folder):
        for name in self.objects():
            file = Path(folder, name)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(self.get(name))
        return Path(folder)

    def clear(self):
        for name in self.objects():
            self.delete(name)
        for key, upload in self._store.uploads(self.key("")):
            self._store.abort(key, upload)
        # MinIO keeps what is deleted for five minutes, in which a benchmark fills the memory.
        for deleted in Path(self.folder).glob("data/.minio.sys/tmp/.trash/*"):
            shutil.rmtree(deleted, ignore_errors=True)


class _S3:
    _clients = {}  # noqa: RUF012  (by process too, since connections do not survive a fork)

    def __init__(self, port, certificate):
        import boto3

        if (os.getpid(), port) not in self._clients:
            session = boto3.Session(KEY, SECRET, region_name="us-east-1")
            endpoint = f"{'https' if certificate else 'http'}://127.0.0.1:{port}"
            client = session.client("s3", endpoint_url=endpoint, verify=certificate or None)
            self._clients[os.getpid(), port] = client
        self.client = self._clients[os.getpid(), port]

    def put(self, key, data):
        self.client.put_object(Bucket=BUCKET, Key=key, Body=data)

    def get(self, key):
        return self.client.get_object(Bucket=BUCKET, Key=key)["Body"].read()

    def delete(self, key):
        self.client.delete_object(Bucket=BUCKET, Key=key)

    def sizes(self, start):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=start)
        return [(each["Key"], each["Size"]) for page in pages for each in page.get("Contents", ())]

    def uploads(self, start):
        # MinIO takes `Prefix` for a whole key, so the filter is applied here.
        pages = self.client.get_paginator("list_multipart_uploads").paginate(Bucket=BUCKET)
        found = [each for page in pages for each in page.get("Uploads", ())]
        return [(each["Key"], each["UploadId"]) for each in found if each["Key"].startswith(start)]

    def abort(self, key, upload):
        self.client.abort_multipart_upload(Bucket=BUCKET, Key=key, UploadId=upload)


class _GCS:
    _OBJECTS = f"/storage/v1/b/{BUCKET}/o"

    def __init__(self, port):
        self.port = port

    def put(self, key, data):
        # Of the emulator's kinds of upload, one loses a trailing CR and one refuses no bytes.
        start = f"/upload{self._OBJECTS}?uploadType=resumable&name={quote(key, safe='')}"
        headers, _ = call(self.port, "POST", start)
        call(self.port, "PUT", headers["Location"].split(f":{self.port}", 1)[1], data)

    def get(self, key):
        return call(self.port, "GET", f"{self._OBJECTS}/{quote(key, safe='')}?alt=media")[1]

    def delete(self, key):
        call(self.port, "DELETE", f"{self._OBJECTS}/{quote(key, safe='')}")

    def sizes(self, start):
        _, body = call(self.port, "GET", f"{self._OBJECTS}?prefix={quote(start, safe='')}")
        return [(each["name"], int(each["size"])) for each in json.loads(body)["items"]]

    def uploads(self, start):
        return []


def _azurite():
    """Imports `harness.azurite` late, since that module needs this one."""
    return import_module("harness.azurite")


def call(port, method, path, body=None, certificate=""):
    """Returns the headers and body of a loopback server's answer, which must be a success."""
    if certificate:
        trusting = ssl.create_default_context(cafile=certificate)
        connection = HTTPSConnection("127.0.0.1", port, timeout=120, context=trusting)
    else:
        connection = HTTPConnection("127.0.0.1", port, timeout=120)
    with closing(connection):
        connection.request(method, path, body)
        response = connection.getresponse()
        if response.status >= 300:
            raise OSError(f"{method} {path}: {response.status} {response.reason}")
        return response.headers, response.read()


def _free_ports(count):
    with ExitStack() as held:
        probes = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


@contextmanager
def _serve(server, command, health, parent=None, *, port=None, certificate="", **environment):
    """Runs `command` in a folder of its own, with `port` or a free one in place of {port}."""
    port = port or _free_ports(1)[0]
    with tempfile.TemporaryDirectory(dir=parent) as folder, Path(folder, "log").open("wb") as log:
        process = subprocess.Popen(
            [word.replace("{port}", str(port)) for word in command],
            cwd=folder,
            env=os.environ | environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
        try:
            deadline = time.monotonic() + 120
            while not _answers(port, health, certificate):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{server} did not start:\n{Path(log.name).read_text()}")
                time.sleep(0.05)
            yield Place(server, port, port, folder=folder, certificate=certificate)
        finally:
            process.kill()
            process.wait()


def _answers(port, path, certificate):
    try:
        call(port, "GET", path, certificate=certificate)
    except OSError:
        return False
    return True


@contextmanager
def moto():
    """Yields the root of an empty bucket in moto, which checks no signature."""
    command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", "{port}"]
    with _serve("moto", command, "/moto-api/") as root:
        root._store.client.create_bucket(Bucket=BUCKET)
        yield root


@contextmanager
def minio(folder=None, certificates=None):
    """Yields the root of an empty bucket in MinIO, which keeps its data under `folder` if given.

    Given an empty folder for `certificates`, it takes only TLS, as SSE-C requires.
    """
    command = ["minio", "server", "--certs-dir", str(certificates or "certs")]
    with _serve(
        "minio",
        [*command, "--address", "127.0.0.1:{port}", "data"],
        "/minio/health/cluster",
        folder,
        certificate=_certify(Path(certificates)) if certificates else "",
        MINIO_BROWSER="off",
        MINIO_CALLHOME_ENABLE="off",
        MINIO_ROOT_PASSWORD=SECRET,
        MINIO_ROOT_USER=KEY,
        MINIO_UPDATE="off",
    ) as root:
        root._store.client.create_bucket(Bucket=BUCKET)
        yield root


def _certify(folder):
    """Makes a self-signed certificate for loopback under MinIO's names, and returns its path."""
    command = ["openssl", "req", "-x509", "-nodes", "-days", "1", "-subj", "/CN=127.0.0.1"]
    command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1"]
    # obstore does not accept an authority's own certificate from a server.
    command += ["-addext", "basicConstraints=critical,CA:FALSE"]
    command += ["-keyout", "private.key", "-out", "public.crt"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return str(folder / "public.crt")


@contextmanager
def seaweed():
    """Yields the root of an empty bucket in SeaweedFS, whose four servers run in one process."""
    names = [f"{n}.port{of}" for n in ("s3", "master", "volume", "filer") for of in ("", ".grpc")]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    options = ports | {
        "dir": ".",
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "filer.localSocket": "filer.sock",
        "master.peers": "none",
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 1024,
        "s3.localSocket": "s3.sock",
        "s3.port.iceberg": 0,
        "volume.max": 64,
    }
    with _serve(
        "seaweed",
        ["weed", "server", "-s3", *(f"-{name}={value}" for name, value in options.items())],
        "/healthz",
        port=ports["s3.port"],
        AWS_ACCESS_KEY_ID=KEY,
        AWS_SECRET_ACCESS_KEY=SECRET,
    ) as root:
        try:
            root._store.client.create_bucket(Bucket=BUCKET)
            # Once it has made a volume, SeaweedFS 4.18 holds writes back until it is 15 s old.
            for _ in range(2):
                root.put("first", b"write")
            root.delete("first")
            yield root
        finally:
            # It names these by its ports, and takes no other folder for them.
            for port in ports.values():
                for left in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                    left.unlink()


@contextmanager
def gcs():
    """Yields the root of an empty bucket in the GCS emulator, behind a proxy with GCS's rules."""
    from harness.proxy import proxied

    command = [sys.executable, "-m", "harness.emulator", "start", "--in-memory", "--quiet"]
    command += ["--host", "127.0.0.1", "--port", "{port}", "--default-bucket", BUCKET]
    project = str(Path(__file__).parents[1])
    with _serve("gcs", command, "/", PYTHONPATH=project) as bare, proxied(bare) as root:
        yield root
