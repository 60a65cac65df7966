"""The page's parts, as the tests name them."""

from playwright.sync_api import expect


def visit(page, namespace, fragment: str = "") -> None:
    page.goto(f"{namespace.url}/#ns={namespace.name}&{fragment}")


def row(page, name: str):
    return page.locator(f"#fleet tbody tr:has(a[title='{name}'])")


def names(page):
    return page.locator("#fleet tbody a")


def press(page, name: str) -> None:
    page.get_by_role("button", name=name, exact=True).click()


def shows(page, selector: str, text) -> None:
    expect(page.locator(selector)).to_contain_text(text)
