"""Saves the state of a stepper's envs for a checkpoint, and restores it. Start reading at `env_saver.py`."""
