"""The package's metadata and dependency ranges are in pyproject.toml."""

from setuptools import setup

setup()
