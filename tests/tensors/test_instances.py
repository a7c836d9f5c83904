"""The search for optimizers sees frozen objects, and freezes no others unless it has to."""

import gc
import weakref

from dcp_hf.tensors.instances import instances_of
from harness import worlds


class Holder:
    def __init__(self, name):
        self.name, self.cycle = name, self


def search_after_a_freeze():
    older = Holder("older")
    gc.freeze()
    newer = Holder("newer")
    assert instances_of([Holder], lambda each: each.name == "newer") == [newer]
    newer, other = weakref.ref(newer), Holder("other")
    gc.collect()
    assert newer() is None
    assert instances_of([Holder], lambda each: each is not other) == [older]


def test_a_frozen_instance_is_found_beside_newer_ones_which_stay_collectable():
    worlds.run(1, search_after_a_freeze)
