"""This package gives the proxy each kind of store's errors, and the rules its test server lacks.

Each module has a class `Service`, which is told whether its proxy is the one next to the server.
`error` gives the store's own answer for a status. While `intercepts` is true, the proxy reads each
request whole and gives it to `answer`, which may pass it on to the server with `fetch`.
"""
