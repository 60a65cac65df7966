"""The rules on which weights two engines run. It mirrors the Go package plan."""

from ._pair import Pair
from ._tables import Subject, differ
from .engine import Model


def pinned(model: Model) -> bool:
    """main is the revision of an engine that names none. It moves, so it vouches for no weights."""
    return model.revision not in ("", "main")


def same_pin(a: Model, b: Model) -> bool:
    """Reports whether the operator gave both one revision, and so said that they belong together."""
    return pinned(a) and a.revision == b.revision


def one_sided_revision(a: Model, b: Model) -> bool:
    return (pinned(a) and not b.revision) or (pinned(b) and not a.revision)


def same_method(a: str, b: str) -> bool:
    """Reports whether two digests of weights can be compared. One with no colon has the empty method."""
    return a[: a.find(":") + 1] == b[: b.find(":") + 1]


def check_model(p: Pair) -> None:
    a, b = p.producer.model, p.consumer.model
    if a.name != b.name:
        p.fail("model_mismatch", Subject("model.name", a.name, b.name), "they must be equal")
    revisions = Subject("model.revision", a.revision, b.revision)
    if differ(a.revision, b.revision):
        p.fail("model_mismatch", revisions, "they must be equal")
    elif one_sided_revision(a, b):
        p.doubt("model_mismatch", revisions, "give both the same revision if they run the same weights")
    if not differ(a.weights, b.weights):
        return
    weights = Subject("model.weights", a.weights, b.weights)
    if not same_method(a.weights, b.weights):
        p.doubt("model_mismatch", weights, "digests of two methods cannot be compared, as with another quantization")
    elif same_pin(a, b):
        p.doubt("model_mismatch", weights, "the checkpoints differ, though both give one revision")
    else:
        rule = "the checkpoints differ; if their KV is interchangeable, give both one revision other than main"
        p.fail("model_mismatch", weights, rule)


def check_context_length(p: Pair) -> None:
    a, b = p.producer.model.context_length, p.consumer.model.context_length
    if differ(a, b):
        rule = "one side refuses a longer request, and the other may wait for it"
        p.doubt("model_mismatch", Subject("model.context_length", a, b), rule)
