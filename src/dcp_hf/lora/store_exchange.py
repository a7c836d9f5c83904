"""Passes LoRA factors between ranks through the store, for a merge."""

from collections.abc import Iterator
from functools import partial

import torch

from dcp_hf.lora.exchange_plan import Loan, Loans
from dcp_hf.lora.merging import Key, Merging
from dcp_hf.pieces import Box
from dcp_hf.storage.commit.workspace import Workspace
from dcp_hf.storage.stores.store import Store


def exchange(store: Store, workspace: Workspace, rank: int, merging: Merging, loans: Loans) -> int:
    """Stages what this rank lends, and gives its size. What it borrows is read layer by layer."""
    size = loans.lent[-1][1].stop if loans.lent else 0
    if size:
        workspace.put_staged(
            store, workspace.factors_file(rank), size, partial(_lent, merging, loans)
        )
        workspace.announce(store, rank, "lent")
    workspace.wait_for(store, {x.rank for each in loans.borrowed.values() for x in each}, "lent")

    def read(loan: Loan) -> tuple[Box, torch.Tensor]:
        file = workspace.factors_file(loan.rank)
        content = bytearray(workspace.fetch(store, file, loan.start, loan.stop))
        return loan.box, torch.frombuffer(content, dtype=torch.float32).view(*map(len, loan.box))

    def borrow(key: Key) -> tuple[tuple[Box, torch.Tensor], ...]:
        return store.each(read, loans.borrowed[key]) if key in loans.borrowed else ()

    merging.borrow = borrow
    return size


def _lent(merging: Merging, loans: Loans) -> Iterator[memoryview]:
    for key, loan in loans.lent:
        values = dict(merging.own(key))[loan.box]
        yield values.to("cpu", torch.float32).contiguous().numpy().data.cast("B")
