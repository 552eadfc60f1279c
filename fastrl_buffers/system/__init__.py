"""Dealing with the operating system: signals, forks and the terminal."""
