"""The operations as Numba kernels, called from inside a compiled step."""
