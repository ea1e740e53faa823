"""The families of `samewise.models` on the C++ kernels of csrc/."""
