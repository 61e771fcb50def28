"""The built-in ops, a file for each family: its records and its public functions."""
