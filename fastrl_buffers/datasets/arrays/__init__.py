"""Flat arrays, as D4RL, OGBench and robomimic store them."""
