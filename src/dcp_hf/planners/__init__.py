"""Planning: no tensor data, no process group and no I/O beyond what a `Catalog` fetches."""
