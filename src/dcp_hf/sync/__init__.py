"""Weights from one set of ranks to another, with no files. Nothing else moves tensors so.

The sending side is planned as a save and the receiving side as a load. They meet in HF coordinates.
"""
