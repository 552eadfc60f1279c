"""The Minari format, through the minari package."""
