"""The embedding back end on a TPU's SparseCores."""
