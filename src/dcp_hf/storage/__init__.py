"""Files, headers and byte ranges. Nothing here knows a model."""
