"""Skips a test whose server is not installed, or fails it where all must be."""

import os
import shutil

import pytest


def require(program):
    if not shutil.which(program):
        if os.environ.get("DCP_HF_REQUIRE_SERVERS"):
            pytest.fail(f"{program} is not on PATH, and DCP_HF_REQUIRE_SERVERS is set")
        pytest.skip(f"{program} is not on PATH; .ci/run installs it")
