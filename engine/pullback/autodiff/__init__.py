"""Derivatives and batching: the interpreters, and the functions that put them on the stack."""
