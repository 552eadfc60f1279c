"""The demonstration files of Unity ML-Agents."""
