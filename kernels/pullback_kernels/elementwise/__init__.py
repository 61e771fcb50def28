"""Elementwise kernels, generated for each device from one formula."""
