"""The stages that transform a stream, one to a file."""
