"""Bringing envs back to the point at which a checkpoint was saved."""
