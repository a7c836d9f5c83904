"""This package replaces a folder's checkpoint so that no crash leaves a mix of old and new files.

Every format has a *commit marker*: a small file without which its loaders fail. That is the index
or the config of a model, the config of an adapter, or the last file of another framework's layout.
One rank runs a `Transaction`, which goes through these steps:

1. Claim the folder: make a hidden workspace in it, and stop any other writer.
2. Recover: finish or roll back what dead writers have left.
3. Stage: all ranks write the new files where no loader looks for them.
4. Publish. If replacing one file is not enough, write a recovery record, withdraw the old marker,
   move the new files into place, remove the old ones, and put the new marker last.

    transaction.py   the steps, and the creation of shards that several ranks write together
    model.py         the files and markers of a model, and when it can be published in one step
    adapter.py       the same for a LoRA adapter; `conversion/transaction.py` has other layouts
    listing.py       what the folder already holds
    side_changes.py  which tokenizer and other side files are written, kept or removed
    recovery.py      step 2 for saves, which is also how a failed save is rolled back
    workspace.py     the hidden folder, which every rank uses
    marks.py         the small files by which ranks wait for each other's staged data

No tensor data is held here. The index, the config and up to 64 MiB of side files are kept in
memory, and larger side files are streamed in blocks of 8 MiB.
"""
