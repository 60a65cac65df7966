"""What schemathesis cannot learn from the document's schemas."""

import uuid

import schemathesis


def has_null(value) -> bool:
    if isinstance(value, dict):
        return any(map(has_null, value.values()))
    if isinstance(value, list):
        return any(map(has_null, value))
    return value is None


@schemathesis.hook
def filter_failure(_context, failure, case, _response) -> bool:
    """The document says in words that nulls and empty parameters are read as absent."""
    values = [item for value in (case.query or {}).values() for item in (value if isinstance(value, list) else [value])]
    return not ("negative_data_rejection" in failure.checks and ("" in values or has_null(case.body)))


@schemathesis.hook
def before_call(_context, case, _kwargs) -> None:
    """Random hosts, ranks and sizes seldom fit together. Mending half the registrations gets the rest stored."""
    if case.operation.label.endswith("{name}") and case.method == "PUT" and case.meta.generation.mode.is_positive:
        body = case.body
        if len(str(body)) % 2 == 0:
            kept = {key: body[key] for key in body.keys() - {"endpoint", "bootstrap", "generation", "workerless"}}
            workers = [w | {"host": "192.0.2.1", "rank": {"tp": i}} for i, w in enumerate(body.get("workers", []))]
            ids = {"boot_id": str(uuid.uuid4()), "lease": str(uuid.uuid4())}
            case.body = kept | ids | {"workers": workers, "parallel": {"tp": max(len(workers), 1)}}
