"""Tools to inspect steps, pipes and buffers: `audit`, plots, and the views that a notebook shows."""
