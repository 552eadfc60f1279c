"""Tables that hold rows, and the memory or files that they live in."""
