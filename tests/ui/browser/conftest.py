"""Chromium, from `$CHROMIUM` or the path. `make test-ui` runs this folder, and `make test` does not."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

QUIET = ["background-networking", "component-update", "gpu", "quic", "sync"]
expect.set_options(timeout=30_000)


@pytest.fixture(scope="session")
def browser():
    if (program := shutil.which(os.environ.get("CHROMIUM", "chromium"))) is None:
        pytest.exit("install Chromium, or set CHROMIUM to its path", 1)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[f"--disable-{name}" for name in QUIET])


@pytest.fixture
def page(browser):
    """A test fails if a script raises, or if the page tries anything that its content policy has to block."""
    with browser.new_context(viewport={"width": 1280, "height": 720}) as context:
        opened, errors = context.new_page(), []
        opened.on("pageerror", lambda error: errors.append(error.message))
        opened.on("console", lambda line: errors.append(line.text) if "Content Security" in line.text else None)
        yield opened
    assert errors == []
