"""This package is shared by the tests, the demo and the benchmarks. None of it is installed."""

import typing

import typing_extensions

# megatron-core 0.21 and the trainers declare Python 3.12, and import this.
vars(typing).setdefault("override", typing_extensions.override)
