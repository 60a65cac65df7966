"""The page's own fleet.js, in Chromium, on the watch vectors that the Go and Python clients also pass."""

from screen import visit

from watch_vectors import watch_cases

# The page also keeps down engines, to show them, and announces no changes. So only the table is compared.
REPLAY = """async (steps) => {
    const fleet = new (await import("./dashboard/fleet.js")).Fleet();
    return steps.map(({event, settled, engines}) => {
        fleet.apply(event, event === "engine" || event === "down" ? engines[0] : {engines, settled});
        fleet.apply("an event of a later version", {});
        return [...fleet.engines.values()].filter((engine) => engine.state !== "down");
    });
}"""


def test_watch_vectors(page, namespace):
    visit(page, namespace)
    for name, steps in watch_cases().items():
        tables = [sorted(table, key=lambda engine: engine["name"]) for table in page.evaluate(REPLAY, steps)]
        assert tables == [step["table"] for step in steps], name
