"""Tables that hold rows, and the RAM or files that tables live in."""
