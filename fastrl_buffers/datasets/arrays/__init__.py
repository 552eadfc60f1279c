"""Named arrays of steps, as D4RL, OGBench, robomimic and many others store them."""
