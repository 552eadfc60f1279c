"""Checks of a checkpoint's folder."""

import json


def strays(folder):
    used = {name for file in folder.glob("*.json") for name in json.loads(file.read_bytes())["content"]["files"]}
    return {file.relative_to(folder).as_posix() for file in [*folder.glob("data/*"), *folder.glob("*.partial")]} - used
