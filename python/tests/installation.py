"""Lets real engines load this tree's package, without installing it in their environments."""

import os
import shutil

import tomllib

from registry_process import SOURCE

SWITCH = os.environ.get("KVREGISTRY_TEST_PLUGINS", "on")
"""The engines' KVREGISTRY_PLUGINS. `make test-upstream` sets it to force."""


def declare_distribution(directory, name, version, entry_points):
    info = directory / f"{name}-{version}.dist-info"
    info.mkdir(exist_ok=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    with (info / "entry_points.txt").open("w") as file:
        for group, points in entry_points.items():
            print(f"[{group}]", *(f"{key} = {target}" for key, target in points.items()), sep="\n", file=file)


def installed(directory):
    """Returns a PYTHONPATH with which this tree's package counts as installed, with its entry points."""
    project = tomllib.loads((SOURCE.parent / "pyproject.toml").read_text())["project"]
    declare_distribution(directory, project["name"], project["version"], project["entry-points"])
    return f"{directory}:{SOURCE}"


def outdated(directory):
    """Returns a folder for the front of a PYTHONPATH, with a copy of the package that knows only older releases."""
    package = shutil.copytree(SOURCE / "kvregistry", directory / "outdated" / "kvregistry", dirs_exist_ok=True)
    with (package / "plugins" / "core" / "versions.py").open("a") as table:
        print('TESTED = {plugin: dict.fromkeys(row, ("0.1.0",)) for plugin, row in TESTED.items()}', file=table)
    return package.parent
