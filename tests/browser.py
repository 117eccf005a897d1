"""A real Chromium, in which a page may log no error and make no request."""

import contextlib
import shutil

import pytest

_PATIENCE_MS = 60_000


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import expect, sync_playwright

    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if program is None:
        pytest.skip("the pages' tests need chromium on the PATH")
    expect.set_options(timeout=_PATIENCE_MS)
    with sync_playwright() as playwright:
        yield (browser := playwright.chromium.launch(executable_path=program, args=["--disable-gpu"]))
        browser.close()


@contextlib.contextmanager
def opened(browser, file, **options):
    page, faults = browser.new_page(**{"viewport": {"width": 1400, "height": 900}} | options), []
    page.set_default_timeout(_PATIENCE_MS)
    page.on("console", lambda message: message.type in ("error", "warning") and faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(error.stack))
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: request.url == file.as_uri() or faults.append(request.url))
    try:
        page.goto(file.as_uri())
        yield page
    finally:
        page.close()
        assert faults == []
