"""Where a save writes: a POSIX folder, S3, GCS, or any other fsspec file system."""
