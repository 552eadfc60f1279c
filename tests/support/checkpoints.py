"""Checks of a checkpoint's folder."""

import json


def strays(folder):
    """Returns the data files and unfinished manifests in the folder that no manifest refers to."""
    used = {name for file in folder.glob("*.json") for name in json.loads(file.read_bytes())["content"]["files"]}
    return {file.relative_to(folder).as_posix() for file in [*folder.glob("data/*"), *folder.glob("*.partial")]} - used
