"""Tensors, ops, and the stack of interpreters that every call of an op goes through."""
