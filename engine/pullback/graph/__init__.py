"""Graphs: tracing a function without data, optimizing what it does, and running that."""
