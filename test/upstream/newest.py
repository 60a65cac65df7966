"""Runs the plug-ins, forced on, and the pairing rules against the newest release of each engine, and says what differs.

`make test-upstream` runs it. It exits with 1 if anything differs, or if a release is not yet in the plug-ins' table.
"""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from kvregistry.plugins.core.versions import TESTED

ROOT = Path(__file__).resolve().parents[2]
EVIDENCE = ROOT / "bin" / "upstream"


@dataclass(frozen=True)
class Engine:
    package: str
    environment: str
    """The start of its environment's name in python/Makefile."""
    suites: dict[str, tuple[str, ...]]
    """The start of each make target's name, and the plug-ins that it tests."""
    releases_are_candidates: bool = False


ENGINES = (
    Engine("vllm", "vllm", {"test-nixl-on": ("nixl",), "test-connectors-on-vllm": ("mooncake",)}),
    Engine("vllm-ascend", "ascend", {"test-connectors-on-ascend": ("ascend", "ascend_layerwise")}, True),
    Engine("sglang", "sglang", {"test-sglang-on": ("sglang",)}),
)


def newest(engine: Engine) -> str:
    command = [sys.executable, "-m", "pip", "index", "versions", engine.package]
    listing = subprocess.check_output(command + ["--pre"] * engine.releases_are_candidates, text=True)
    return listing.partition("(")[2].partition(")")[0]


def run_suite(target: str) -> list[str]:
    """Returns why the plug-in stayed off, if it did, and the first tests that failed."""
    folder = EVIDENCE / target
    report = folder.with_name(f"{target}.xml")
    flags = f"PYTEST_FLAGS=--maxfail 3 -k 'not WholeStack' --basetemp {folder} --junitxml {report} -o junit_logging=all"
    environment = os.environ | {"KVREGISTRY_TEST_PLUGINS": "force"}
    if subprocess.run(["make", "-C", ROOT / "python", target, flags], env=environment).returncode == 0:
        return []
    if not report.exists():
        return [f"{target} did not get as far as its tests: see the output above"]
    logs, failures = [path.read_text(errors="replace") for path in folder.rglob("*.log")], []
    for case in ElementTree.parse(report).iter("testcase"):
        for problem in (*case.iter("failure"), *case.iter("error")):
            logs += case.itertext()
            failures.append(f"{case.get('name')}: {problem.get('message', '').splitlines()[0][:200]}")
    causes = {cause for log in logs for cause in re.findall(r"plug-in is off, and (.*)", log)}
    return [*sorted(causes), *failures] or [f"{target} failed: see the output above"]


def check_rules(engine: Engine, version: str) -> list[str]:
    """Returns where upstream's own functions answer otherwise than the pairing rules' vectors."""
    python = ROOT / "python" / f".venv-{engine.environment}-{version}" / "bin" / "python"
    command = [str(python), str(ROOT / "plan" / "testdata" / "record.py"), engine.package, "--check"]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return [f"pairing rules: {line}" for line in done.stdout.splitlines() or ["failed"]] if done.returncode else []


def main() -> int:
    shutil.rmtree(EVIDENCE, ignore_errors=True)
    EVIDENCE.mkdir(parents=True)
    findings: dict[str, list[str]] = {}
    for engine in ENGINES:
        version = newest(engine)
        found = findings[f"{engine.package} {version}"] = []
        for target, plugins in engine.suites.items():
            differences = run_suite(f"{target}-{version}")
            unlisted = [plugin for plugin in plugins if version not in TESTED[plugin][engine.package]]
            found += differences or [
                f"{plugin} passes, and stays off until versions.py lists it" for plugin in unlisted
            ]
        found += check_rules(engine, version)
    for release, found in findings.items():
        print(f"{release}:" if found else f"{release}: nothing differs", *found, sep="\n  ")
    return int(any(findings.values()))


if __name__ == "__main__":
    sys.exit(main())
