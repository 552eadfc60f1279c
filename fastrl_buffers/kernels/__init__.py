"""Array maths, compiled by numba. Kernels work on arrays and addresses, never on TensorDicts."""
