"""This package finds the side files of a model: the files that go with any of its weights.

Side files are the tokenizer, `generation_config.json`, custom code, the license, and subfolders
with other parts of the model. A save or a conversion copies them from its source. The source's
weights in any format, a trainer's state, and files outside the source must never come along, since
a saved folder is made to be published.

    search.py     walks a source folder, and returns a `SideFile` for each file to copy
    links.py      decides which symbolic links are followed
    hub.py        downloads the side files that a snapshot in the Hub cache lacks
    tokenizer.py  counts and compares the tokens of tokenizers

`commit/side_changes.py` then decides which of them the destination gets.

The search holds only files of under 1 KiB, and reads at most the first 256 KiB of a file that may
hold weights. To judge a subfolder it reads the source's configs, code and README, of at most 20 MB
each. A `SideFile` is read in blocks of 8 MiB, but `tokenizer.py` parses whole files.
"""
