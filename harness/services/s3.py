"""The errors of S3."""

from http import HTTPStatus

from harness.wire import response


class Service:
    def __init__(self, nearest):
        self.nearest = nearest

    def error(self, status, message=None):
        code = {403: "AccessDenied", 501: "NotImplemented", 503: "SlowDown"}[status]
        message = message or HTTPStatus(status).phrase
        body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
        return response(status, body.encode(), "application/xml")

    def intercepts(self, settings):
        return False
