"""Holds today's code to what earlier releases wrote and promised.

data/inputs/    tiny models and adapters, written by transformers and PEFT, with every weight random
data/<commit>/  what that release made of them, written by `scripts/released <commit>`:
  <case>/         a folder for each save and conversion in `cases.py`
  killed/         the states that a folder passed through during each call in `killed.py`
  names.json      the families' roles and sizes, and the keys of each command's JSON

Users have folders like these, so the data is never edited to make a test pass. The tests and the
generator use only the public API, since they run against every version of the package.
"""
