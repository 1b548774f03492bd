"""CUDA C++ kernels, their compilation and their launch."""
