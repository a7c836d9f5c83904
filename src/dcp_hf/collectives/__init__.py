"""This package has the collectives that a weight sync and a load with `share=` make themselves.

`ranks.py` has them, and turns an error on one rank into an error on all. `groups.py` checks the
process group, and chooses the device of the messages. Neither allocates memory for tensor data.
"""
