"""Importing this module makes mcore-bridge's n-gram tables parameters, and not host tensors."""

import os

os.environ["NGRAM_EMBEDDING_CPU_OFFLOAD"] = "0"
