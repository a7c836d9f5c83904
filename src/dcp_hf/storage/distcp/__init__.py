"""This package handles DCP's and `torch.save`'s formats for conversions, and runs no pickle.

A DCP checkpoint is a `.metadata` pickle and `.distcp` files, in which each chunk of a tensor is a
zip archive as `torch.save` writes it.

    pickles.py    parses a pickle as data, without importing or calling what it names
    metadata.py   lists each tensor's chunks, and the byte range of each chunk's archive
    archives.py   finds a tensor's raw bytes in an archive, so that `engine/` can read them
    skeleton.py   makes an archive without its tensors' bytes, which a conversion streams in

No tensor data is read here. The limits are 1 GB for `.metadata`, 64 MiB for an archive's directory
or pickle, and 40 million objects in a pickle.
"""
