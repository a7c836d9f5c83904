"""What `HFWriter` does: files laid out by the coordinator, written by all ranks, committed."""
