"""Seeing what flows: the audit, and views for notebooks."""
