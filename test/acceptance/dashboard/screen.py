"""The page's parts, as the tests name them."""

from playwright.sync_api import expect


def visit(page, namespace, fragment: str = "") -> None:
    page.goto(f"{namespace.url}/#ns={namespace.name}&{fragment}")


def row(page, name: str):
    return page.locator(f"#fleet tbody tr:has(a[title='{name}'])")


def names(page):
    return page.locator("#fleet tbody a")


def listed(page, label: str):
    return page.locator(f"#panel ul[aria-label='{label}'] > li")


def touch(locator) -> None:
    """Taps on a phone, and clicks elsewhere."""
    if locator.page.evaluate("navigator.maxTouchPoints"):
        locator.tap()
    else:
        locator.click()


def press(page, name: str) -> None:
    touch(page.get_by_role("button", name=name, exact=True))


def shows(page, selector: str, text) -> None:
    expect(page.locator(selector)).to_contain_text(text)
