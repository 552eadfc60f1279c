"""AsyncStepper, which steps envs in worker processes."""
