"""What the projects' own tests share. The shipped suites use none of it."""

import os
import shutil

import pytest

pytest_plugins = ["pytester"]


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=program, args=["--disable-quic"])
        yield chromium
        chromium.close()


@pytest.fixture
def open_page(browser):
    """Open a file in headless Chromium. The test fails if the page fetches anything or logs an error."""
    context, problems = browser.new_context(offline=True, viewport={"width": 1280, "height": 900}), []

    def open_file(path):
        page = context.new_page()
        page.on("request", lambda request: request.is_navigation_request() or problems.append(request.url))
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.goto(path.as_uri())
        return page

    yield open_file
    context.close()
    assert problems == []
