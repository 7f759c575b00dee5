"""HSTU's attention as Pallas kernels, for TPUs and GPUs."""
