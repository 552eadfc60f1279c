"""ReplayBuffer, with its samplers and units, and Mixer."""
