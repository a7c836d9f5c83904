"""Runs the GCS emulator without the record that it keeps for a restart.

It rewrites that at every change, with all that was ever deleted, so a long run would slow down.
"""

import runpy

from gcp_storage_emulator.storage import Storage

if __name__ == "__main__":
    Storage._write_config_to_file = lambda _: None
    runpy.run_module("gcp_storage_emulator", run_name="__main__")
