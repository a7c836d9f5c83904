"""This module is the last import of the process that ranks are forked from.

A rank's collector would otherwise walk all that was imported, and so copy each of its pages.
"""

import gc

gc.freeze()
gc.set_threshold(20_000)
