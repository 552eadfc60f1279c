"""The Minari format, which is read and written through the minari package."""
