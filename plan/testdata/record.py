"""Records what upstream's own functions answer for a grid of layouts, or checks a release against the record.

The functions run unchanged, on stand-ins for the objects around them. README.md has the steps.
"""

import argparse
import json
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ascend_cases
import sglang_cases
import vllm_cases
from upstream import Case, Upstream, release

RELEASES = Path(__file__).parent / "releases"
Vector = dict[str, Any]
Recorder = Callable[[Upstream], Iterator[Case | Vector]]

PROJECTS: dict[str, list[Recorder]] = {
    "vllm": [vllm_cases.handshakes, vllm_cases.nixl, vllm_cases.mooncake],
    "vllm-ascend": [ascend_cases.handshakes, ascend_cases.ascend, ascend_cases.layerwise, ascend_cases.hybrid],
    "sglang": [sglang_cases.handshakes, sglang_cases.sglang],
    "flagcx": [vllm_cases.flagcx],
}


def answer(case: Case) -> Vector:
    shared, producer, consumer, run = case
    vector: Vector = {"shared": shared.strip(), "producer": producer, "consumer": consumer}
    try:
        sources = run()
    except (AssertionError, RuntimeError):
        return vector | {"rejected": True}
    return vector if sources is None else vector | {"sources": sources}


def answers(recorder: Recorder, up: Upstream) -> list[Vector]:
    return [case if isinstance(case, dict) else answer(case) for case in recorder(up)]


def describe(vector: Vector) -> tuple[str, Any]:
    """Returns a vector's question and its answer."""
    if "handshake" in vector:
        return vector["handshake"], set(vector["names"])
    outcome = "refuses" if vector.get("rejected") else f"accepts {vector.get('sources', '')}".strip()
    return f"{vector['shared']} | {vector['producer']} | {vector['consumer']}", outcome


def differences(project: str, up: Upstream, record: Path) -> Iterator[str]:
    recorded = dict(describe(json.loads(line)) for line in record.read_text().splitlines())
    whole = True
    for recorder in PROJECTS[project]:
        try:
            vectors = answers(recorder, up)
        except Exception:  # Upstream has moved or changed what the recorder calls.
            whole = False
            yield f"{recorder.__module__}.{recorder.__name__} no longer runs:\n{traceback.format_exc(limit=-2)}"
            continue
        for question, now in map(describe, vectors):
            before = recorded.pop(question, "was not asked")
            if now != before and isinstance(before, set):
                yield f"{question}: adds {sorted(now - before)} and drops {sorted(before - now)}"
            elif now != before:
                yield f"{question}: {now}; the record {before}"
    if whole:
        yield from (f"{question}: is no longer asked" for question in recorded)


def record_for(project: str, version: str) -> Path:
    """Returns the version's own record, or else the newest one."""
    records = {path.stem.removeprefix(f"{project}-"): path for path in RELEASES.glob(f"{project}-[0-9]*.jsonl")}
    return records.get(version) or records[max(records, key=release)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("project", choices=PROJECTS)
    parser.add_argument("--wheels", type=Path, help="a folder with the project's wheel; by default, the installed one")
    parser.add_argument("--check", action="store_true", help="write nothing, and exit with 1 if an answer differs")
    args = parser.parse_args()
    flagcx = args.project == "flagcx"  # It has no releases, and uses vLLM's topology.
    up = Upstream("vllm" if flagcx else args.project, args.wheels)
    name = "flagcx" if flagcx else f"{args.project}-{up.version}"
    path = RELEASES / f"{name}.jsonl"
    if not args.check:
        vectors = [vector for recorder in PROJECTS[args.project] for vector in answers(recorder, up)]
        path.write_text("".join(json.dumps(vector, separators=(",", ":")) + "\n" for vector in vectors))
        print(f"wrote {len(vectors)} vectors to {path}")
        return 0
    record = path if flagcx else record_for(args.project, up.version)
    found = list(differences(args.project, up, record))
    print(*found, f"{name} has {len(found)} differences from {record.name}", sep="\n")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
