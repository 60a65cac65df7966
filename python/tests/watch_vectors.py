"""Reads testdata/watch.json, for the tests of this package and of the dashboard."""

import json

from registry_process import ROOT


def watch_cases():
    """Returns each case's steps by its name, with whole summaries in place of their labels."""
    file = json.loads((ROOT / "testdata" / "watch.json").read_text(encoding="utf-8"))
    assert file["cases"]
    for steps in file["cases"].values():
        for step in steps:
            for key in ("engines", "changes", "table"):
                step[key] = [file["spec"] | file["summaries"][label] for label in step.get(key, ())]
    return file["cases"]
