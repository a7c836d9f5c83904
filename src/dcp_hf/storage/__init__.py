"""This package handles checkpoint files and the places that hold them. It knows no model.

A load starts from `Checkpoint` (`checkpoint.py`), which says where each tensor's bytes are:

1. `locations.py` turns the caller's path, URL or Hub id (`hub_ids.py`) into a `StorePath`. Local
   paths are in `files.py`, and paths into any other store in `pinning.py`.
2. `folder.py` chooses the index and the weight files. `header.py` parses a file's header when one
   of its tensors is first asked for, and `per_rank.py` joins the files of torch's own writer.
3. `engine/` reads the bytes, and verifies them against the file that `checksums.py` reads.
   `block_sums.py` has that file's present format, and `blocks.py` its arithmetic.

A load uses one version of each file, and `versions.py` checks that all ranks have the same one.
`kept_source.py` remembers that version, so that it can be the source of a save hours later.

A save gets a `Store` (`stores/`) from `locations.open_store`. `commit/` stages and publishes its
files there, and `side_files/` finds the tokenizer and whatever else goes with the weights.

Stores fail and cache. `outages.py` is the one retry policy, `faults.py` tells what a client's
exception means, `credentials.py` keeps secrets out of messages, and `mounts.py` gets past a mount's
cached lookups. `distcp/` reads and writes DCP's own format for conversions, and runs no pickle.

Files are untrusted input, so whatever is read whole has a limit: 20 MB for a config, 100 MB for a
header, 200 MB for an index or a side file, and 1 GB for DCP's metadata. A reader keeps at most
128 MiB of side files for later saves. The buffers for tensors belong to `engine/`.
"""
