"""What kernels run on: vector code and threads, CUDA launches, and the CUDA simulator."""
