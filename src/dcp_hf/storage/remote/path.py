"""TRANSITIONAL"""

from typing import Any

AnyPath = Any
