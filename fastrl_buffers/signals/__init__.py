"""Reward signals and imitation."""
