"""Native code for the CPU.

A kernel is a function of a task number, which `pool` runs for every task on one set of threads.
Kernels are written in Numba (`jit`) on explicit vectors (`simd`); those that come from a formula
skip Numba and go straight to LLVM. Either way the object code is cached on disk (`native`).
"""
