"""Compiled array maths. Private: it knows arrays and addresses, never TensorDicts."""
