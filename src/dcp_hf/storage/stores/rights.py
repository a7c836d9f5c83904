"""Tests the rights that a save to GCS or Azure needs only after its weights have been uploaded."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from dcp_hf.errors import Error
from dcp_hf.storage.stores.store import Store
from dcp_hf.storage.threads import thread_pool


@contextmanager
def checking_rights(
    store: Store, scratch: str, *, read: str | None, delete: str | None
) -> Iterator[None]:
    """Tries each right on an empty object while the block runs, and raises `Error` at its end.

    Args:
        scratch: The save's workspace.
        read: What the store calls the right to read, or None if the save does without.
        delete: Likewise, the right to delete.
    """

    def test(verb: str, use: Callable[[str], object], right: str) -> None:
        store.put(name := f"{scratch}/may-{verb}", b"")
        try:
            # A later save may have removed the workspace, which this one will notice by itself.
            with suppress(FileNotFoundError):
                use(name)
        except PermissionError as cause:
            raise Error(
                f"{store.label} may be written, but this save must also {verb} there "
                f"({cause.strerror}): allow {right}."
            ) from None

    uses = (("read", store.read, read), ("delete", store.remove, delete))
    tests = [partial(test, verb, use, right) for verb, use, right in uses if right]
    with thread_pool(1) as pool:
        outcome = pool.submit(store.together, *tests)
        # Where requests are not to overlap, the tests come first.
        if store.concurrency == 1:
            outcome.exception()
        yield
    outcome.result()
