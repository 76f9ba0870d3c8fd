"""Chromium and Firefox, headless, through their own WebDriver programs."""

import base64
import os
import shutil
from contextlib import contextmanager

import pytest
from selenium import webdriver
from selenium.webdriver.common.print_page_options import PrintOptions

PROGRAMS = {
    "chromium": (("chromium", "chromium-browser", "google-chrome"), "chromedriver"),
    "firefox": (("firefox", "firefox-esr"), "geckodriver"),
}


def _chromium(program, driver):
    options = webdriver.ChromeOptions()
    options.binary_location, options.accept_insecure_certs = program, True
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-sync"]
    flags += ["disable-background-networking", "disable-component-update", "no-proxy-server"]
    flags += ["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    for flag in flags:
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    return webdriver.Chrome(options, webdriver.ChromeService(driver))


def _firefox(program, driver):
    options = webdriver.FirefoxOptions()
    options.binary_location, options.accept_insecure_certs = program, True
    options.add_argument("-headless")
    options.set_preference("network.dns.disabled", True)  # so it reaches loopback addresses alone
    options.set_preference("network.proxy.type", 0)
    return webdriver.Firefox(options, webdriver.FirefoxService(driver))


@contextmanager
def browser(name):
    """Where it is not installed the test is skipped, except in CI."""
    names, driver = PROGRAMS[name]
    program = next(filter(None, map(shutil.which, names)), None)
    if not (program and shutil.which(driver)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {names[0]} and {driver}")
    with {"chromium": _chromium, "firefox": _firefox}[name](
        program, shutil.which(driver)
    ) as opened:
        opened.set_window_size(1280, 900)
        yield opened


def emulate(chromium, width, height):
    """A window cannot be as narrow as a phone, or as tall as a page."""
    size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    chromium.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)


def save_whole_page(chromium, width, path):
    emulate(chromium, width, 740)
    emulate(
        chromium, width, chromium.execute_script("return document.documentElement.scrollHeight")
    )
    chromium.save_screenshot(str(path))


def printed(driver):
    """The page as a PDF on A4."""
    options = PrintOptions()
    options.page_width, options.page_height = 21.0, 29.7
    return base64.b64decode(driver.print_page(options))
