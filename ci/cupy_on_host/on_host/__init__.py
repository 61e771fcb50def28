"""The Python half of the stand-in for NVIDIA's driver and libraries."""
