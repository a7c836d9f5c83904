"""This module checks a process group, and chooses the device for its messages."""

from collections import Counter
from uuid import uuid4
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from dcp_hf.errors import Error

_HOST = torch.device("cpu")
# This caches why a group's ranks cannot send from their devices. It has "" if they can.
_OBSTACLES: "WeakKeyDictionary[dist.ProcessGroup, str]" = WeakKeyDictionary()


def resolve(group: "dist.ProcessGroup | None", argument: str) -> "dist.ProcessGroup | None":
    """Returns the group that `argument` means, or None if there is only this process."""
    if group is None:
        return dist.group.WORLD if dist.is_available() and dist.is_initialized() else None
    # This is what `dist.new_group` returns on the ranks that it leaves out.
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise Error("This rank is not in the group: make the call only on the ranks that are.")
    if not (isinstance(group, dist.ProcessGroup) and is_registered(group)):
        raise Error(
            f"{argument} must be a live process group that torch.distributed has registered, and "
            f"this {type(group).__name__} is not. Make it with dist.new_group, or between two jobs "
            "with a helper such as SGLang's init_custom_process_group."
        )
    return group


def is_registered(group: "dist.ProcessGroup | None") -> bool:
    """Returns whether torch knows the group's ranks, as it must for point-to-point messages."""
    try:
        dist.get_process_group_ranks(group)
    except (KeyError, ValueError):
        return False
    return True


def message_device(group: "dist.ProcessGroup | None", argument: str) -> torch.device:
    """Returns the device whose memory the group sends. All of its ranks must call this.

    gloo sends only from the host. NCCL and its like send only from the current device, and need
    each rank to have a device to itself.
    """
    if group is None or group.size() == 1:
        return _HOST
    backends = dict(entry.split(":") for entry in dist.get_backend_config(group).split(","))
    kinds = [k for k, name in backends.items() if k != "cpu" and name not in ("gloo", "mpi")]
    if not kinds:
        return _HOST
    module = torch.get_device_module(kinds[0])
    device = torch.device(kinds[0], module.current_device()) if module.is_available() else None
    if (obstacle := _OBSTACLES.get(group)) is None:
        obstacle = _OBSTACLES[group] = _find_obstacle(group, device)
    if obstacle and "cpu" not in backends:
        raise Error(
            f"{obstacle}, but {backends[kinds[0]]} needs one for each rank. Call "
            f"torch.{kinds[0]}.set_device first; or if that is meant, pass a gloo group, such as "
            f'{argument}=dist.new_group(backend="gloo").'
        )
    return _HOST if obstacle or device is None else device


def _find_obstacle(group: dist.ProcessGroup, device: torch.device | None) -> str:
    """Compares the ranks' devices through the group's store, since a collective would fail."""
    store, rank = group.get_group_store(), group.rank()
    prefix = "dcp_hf/devices"
    store.set(f"{prefix}/{rank}", _identity(device))
    if rank == 0:
        identities = store.multi_get([f"{prefix}/{each}" for each in range(group.size())])
        store.set(f"{prefix}/obstacle", _obstacle_among(identities))
    return store.get(f"{prefix}/obstacle").decode()


def _identity(device: torch.device | None) -> str:
    """Names a device uniquely. Its index does not, since each process numbers those it can see."""
    if device is None:
        return ""
    properties = torch.get_device_module(device).get_device_properties(device)
    # A device that reports no UUID is taken to be this rank's own.
    return str(getattr(properties, "uuid", None) or uuid4())


def _obstacle_among(identities: list[bytes]) -> str:
    """Returns why ranks with these devices cannot send from them, or "" if they can."""
    if b"" in identities:
        return f"Rank {identities.index(b'')} of the group has no device"
    shared, count = Counter(identities).most_common(1)[0]
    if count == 1:
        return ""
    first, second, *_ = (rank for rank, each in enumerate(identities) if each == shared)
    return f"Ranks {first} and {second} of the group use the same device"
