"""What the operating system does to a run: signals, forks and the terminal."""
