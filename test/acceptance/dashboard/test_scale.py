"""A large fleet is shown whole. The times are printed, and not judged."""

import statistics
from concurrent.futures import ThreadPoolExecutor

from playwright.sync_api import expect
from screen import names, row, shows

ENGINES = 2048
UNTIL_A_ROW = 'while (!document.querySelector("#fleet tbody tr")) await new Promise((f) => setTimeout(f, 20))'
REDRAW = 'document.getElementById("search").dispatchEvent(new Event("input"))'


class Stopwatch:
    """Counts the CPU time of the page's main thread, which other work on the machine changes little."""

    def __init__(self, page) -> None:
        self.page = page
        self.devtools = page.context.new_cdp_session(page)
        self.devtools.send("Performance.enable", {"timeDomain": "threadTicks"})

    def total_ms(self) -> float:
        metrics = self.devtools.send("Performance.getMetrics")["metrics"]
        return next(metric["value"] for metric in metrics if metric["name"] == "TaskDuration") * 1000

    def time(self, script: str) -> float:
        """Runs the script, and stops after the next frame."""
        began = self.total_ms()
        self.page.evaluate(
            f"async () => {{ {script}; await new Promise((f) => requestAnimationFrame(() => setTimeout(f))) }}"
        )
        return self.total_ms() - began


def test_two_thousand_engines(page, namespace, capsys):
    def boot(i):
        role, absent = ("prefill", "decode")[i % 2], [1] if i == ENGINES - 1 else []
        namespace.boot(f"{role}-{i}", role, tp=8, host=f"node-{i}.example", labels={"zone": "a"}, absent=absent)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(boot, range(ENGINES)))
    page.goto(f"{namespace.url}/#ns={namespace.name}-empty")
    shows(page, "#fleet", "has no engines")
    stopwatch = Stopwatch(page)
    loaded = stopwatch.time(f'location.hash = "ns={namespace.name}"; {UNTIL_A_ROW}')
    shows(page, ".sides", "1,024/1,024 prefill1,023/1,024 decode ready")
    expect(names(page)).to_have_count(30)
    expect(row(page, "decode-2047")).to_contain_text("missing tp=1")
    shows(page, "#panel", "decode-2047 lacks 1 of its ranks")

    def redraw():
        return statistics.median(stopwatch.time(REDRAW) for _ in range(5))

    times = loaded, redraw(), stopwatch.time('document.querySelector(".more button").click()'), redraw()
    with capsys.disabled():
        print(
            "\n2,048 engines, ms of CPU: load {:.0f}, redraw {:.0f}, show all {:.0f}, redraw of all {:.0f}".format(
                *times
            )
        )
    expect(names(page)).to_have_count(ENGINES)
    page.get_by_label("Search").fill("node-1999.")
    expect(names(page)).to_have_text(["decode-1999"])
