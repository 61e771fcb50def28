"""Data in: CSV files, and batches of examples."""

from pullback.io.batching import batches
from pullback.io.csv_files import decode_csv, read_csv

__all__ = ["batches", "decode_csv", "read_csv"]
