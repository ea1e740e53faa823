"""The families of `samewise.models` on PyTorch: on a GPU with Triton kernels, or on the CPU with plain ones."""
