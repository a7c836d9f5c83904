"""This module has Azure Blob Storage's errors, and a kind of account that Azurite lacks.

With the quirk "hierarchical", the account has a hierarchical namespace: writing a blob makes its
directories, which outlast it, appear in listings, and can be deleted only while they are empty.
ETags in listings then also lose their quotes, as they do in every account on Azure.
With "data-lake:NAME" as well, that blob was made through Data Lake's API, and takes no blocks.
"""

import re
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

from harness.wire import Head, pieces_of, response

_CODES = {
    403: ("AuthorizationPermissionMismatch", "This request is not authorized."),
    409: ("DirectoryIsNotEmpty", "This operation is not permitted on a non-empty directory."),
    429: ("ServerBusy", "The server is busy."),
    500: ("InternalError", "The server encountered an internal error."),
    501: ("NotImplemented", "The operation is not implemented."),
    503: ("ServerBusy", "The server is busy."),
}
_DIRECTORY = (
    "<Blob><Name>{}</Name><Properties><Etag>0x1</Etag><Content-Length>0</Content-Length>"
    "<BlobType>BlockBlob</BlobType></Properties><Metadata>{}</Metadata></Blob>"
)


class Service:
    def __init__(self, nearest):
        # The paths that were written through this proxy, and the directories that they made.
        self.files, self.directories = set(), set()

    def error(self, status, message=None, code=None):
        code, usual = (code, message) if code else _CODES[status]
        body = f"<Error><Code>{code}</Code><Message>{message or usual}</Message></Error>"
        head, pieces = response(status, body.encode(), "application/xml")
        return Head(head.line, [*head.fields, ("x-ms-error-code", code)]), pieces

    def intercepts(self, settings):
        return "hierarchical" in settings.quirks

    async def answer(self, head, body, fetch, settings):
        method, target, _ = head.line.split()
        query = dict(parse_qsl(urlsplit(target).query))
        name = unquote("/".join(urlsplit(target).path.split("/")[3:]))
        if method == "DELETE" and name in self.directories:
            if any(path.startswith(f"{name}/") for path in self.files | self.directories):
                return self.error(409)
            self.directories.remove(name)
            return response(202)
        foreign = f"data-lake:{name}" in settings.quirks and name not in self.files
        if foreign and method == "PUT" and query.get("comp") in ("block", "blocklist"):
            return self.error(409, "Blob operation is not supported.", "BlobOperationNotSupported")
        answer, content = await fetch(head, body)
        if method == "PUT" and answer.status == 201:
            self.files.add(name)
            self.directories |= {name[: slash.start()] for slash in re.finditer("/", name)}
        elif method == "DELETE":
            self.files.discard(name)
        elif query.get("comp") == "list" and answer.status == 200:
            return response(200, self.listing(content.decode(), query).encode(), "application/xml")
        return answer, pieces_of(content)

    def listing(self, text, query):
        text = re.sub('<Etag>(?:"|&quot;)(.*?)(?:"|&quot;)</Etag>', r"<Etag>\1</Etag>", text)
        prefix, added = query.get("prefix", ""), ""
        marked = "<hdi_isfolder>true</hdi_isfolder>" * ("metadata" in query.get("include", ""))
        for directory in sorted(d for d in self.directories if d.startswith(prefix)):
            as_prefix = f"<BlobPrefix><Name>{escape(directory)}/</Name></BlobPrefix>"
            if "delimiter" not in query:
                added += _DIRECTORY.format(escape(directory), marked)
            elif "/" not in directory[len(prefix) :] and as_prefix not in text:
                added += as_prefix
        return text.replace("<Blobs/>", "<Blobs></Blobs>").replace("<Blobs>", f"<Blobs>{added}")
