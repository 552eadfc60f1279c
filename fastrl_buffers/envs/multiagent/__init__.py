"""MultiAgentStepper, which steps PettingZoo envs."""
