"""Tensors in, tensors out: Triton kernels, launchers for the C++ extension, and PyTorch references."""
