"""Reward signals, such as curiosity and GAIL, and behavioural cloning."""
