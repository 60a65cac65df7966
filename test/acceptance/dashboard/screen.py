"""The page's parts, as the tests name them."""

from playwright.sync_api import expect

DEVICES = {
    "desktop": {"viewport": {"width": 1280, "height": 800}},
    "phone": {"viewport": {"width": 390, "height": 780}, "has_touch": True, "is_mobile": True},
}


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


def enter_token(page, token: str) -> None:
    page.locator("[name=token]").fill(token)
    page.keyboard.press("Enter")


def shows(page, selector: str, text) -> None:
    expect(page.locator(selector)).to_contain_text(text)
