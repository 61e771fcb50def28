"""Generates the parts of the site that come from the code, and records the public API."""
