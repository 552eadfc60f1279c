"""Bridges to TorchRL and Stable-Baselines3."""
