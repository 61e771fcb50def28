"""Pullback's kernels: raw arrays in, raw arrays out. Nothing here imports the engine.

Each family has a `reference` module (plain array code that runs on every device), and tuned `cpu`
and `cuda` modules whose functions take the inputs, then the outputs to fill, then the parameters.
This package is internal to Pullback: its names may change between releases.
"""
