"""This module finds out what an S3 store cannot do, before any weight is uploaded.

The tests are a few empty objects in the save's workspace. They run beside the save's own first
requests, so they add no round trip in series, and a process repeats none that has passed, except
for the permission to delete.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from io import BytesIO
from threading import Event

from dcp_hf.errors import Error
from dcp_hf.storage import faults
from dcp_hf.storage.stores.objects import ObjectStore
from dcp_hf.storage.stores.s3_capabilities import Capabilities, Condition, Support
from dcp_hf.storage.stores.store import Needs


class Preflight:
    """A `Preflight` runs the tests of one save.

    Args:
        try_condition: Writes the object of that name, under a condition that it is not there or
            has a version that it cannot have.

    Attributes:
        written: The scratch objects that the tests have most likely left.
    """

    def __init__(
        self,
        store: ObjectStore,
        capabilities: Capabilities,
        try_condition: Callable[[str, Condition], Support],
        scratch: str,
    ) -> None:
        self._store, self._capabilities, self._try_condition = store, capabilities, try_condition
        self._name = f"{scratch}/preflight"
        self.written: list[str] = []
        self._tested: dict[Condition, Event] = {"IfNoneMatch": Event(), "IfMatch": Event()}

    def tests(self, needs: Needs) -> list[Callable[[], None]]:
        """Returns the tests for what the save needs and this process does not know yet."""
        capabilities, reads = self._capabilities, needs.reads and not self._capabilities.has_read
        tests: list[Callable[[], None]] = [partial(self._test_an_object, reads=reads)]
        if needs.removes:
            tests.append(self._test_removal)
        # The known stores have multipart uploads. Without kms:Decrypt, they refuse the first part.
        if (
            needs.multipart
            and capabilities.vendor == "unknown"
            and not capabilities.has_completed_upload
        ):
            tests.append(self._test_multipart)
        return tests

    def wait_for(self, condition: Condition) -> None:
        """Returns once it is known how the store takes the condition, or its test has failed."""
        self._tested[condition].wait()

    def _test_an_object(self, *, reads: bool) -> None:
        """Tests both conditions, and reading if it is needed, on one scratch object."""
        store, conditions = self._store, self._capabilities.conditions
        exists, then = False, [self._test_reading] * reads
        try:
            if "IfNoneMatch" not in conditions:
                self._test_if_none_match()
                exists = True
            self._tested["IfNoneMatch"].set()
            if "IfMatch" not in conditions:
                then.append(self._test_if_match)
            if then and not exists:
                store.put(self._name, b"")
            if then or exists:
                self.written.append(self._name)
            store.together(*then)
        finally:
            for event in self._tested.values():
                event.set()

    def _test_if_none_match(self) -> None:
        """Creates the object twice at once, to know before the save's first conditional write."""
        pair = self._store.each(partial(self._try_condition, self._name), ["IfNoneMatch"] * 2)
        support: Support = next((result for result in pair if result != "uncertain"), "uncertain")
        if support == "refused":
            # This raises if the refusal had another cause, which then must not be remembered.
            self._store.put(self._name, b"")
        self._capabilities.conditions["IfNoneMatch"] = support

    def _test_if_match(self) -> None:
        self._capabilities.conditions["IfMatch"] = self._try_condition(self._name, "IfMatch")

    def _test_reading(self) -> None:
        try:
            self._store.read(self._name)
        except PermissionError as cause:
            raise Error(
                f"{self._store.label} may be written but not read ({cause.strerror}), and this "
                "save reads back some of what it writes: allow s3:GetObject there."
            ) from None

    def _test_removal(self) -> None:
        """Deletes an absent key, since S3 checks the permission whether or not it exists."""
        try:
            self._store.remove(f"{self._name}.absent")
        except faults.Unavailable:
            raise
        except OSError as cause:
            raise Error(
                f"{self._store.label} holds files that this save must remove, but nothing may be "
                f"removed there ({cause.strerror}): allow s3:DeleteObject, or name a new folder."
            ) from None

    def _test_multipart(self) -> None:
        store, name = self._store, f"{self._name}.parts"
        upload = store.begin_upload(name, "")
        try:
            store.complete(name, upload, [store.put_part(name, upload, 1, BytesIO(b"0"))])
        except BaseException:
            with suppress(OSError):
                store.abort(name, upload)
            raise
        self.written.append(name)
        self._capabilities.has_completed_upload = True
