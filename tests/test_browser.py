"""The explorer, worked in JupyterLab in Firefox. Set FIRENB_SCREENSHOT to a file's name to see it."""

import os
import secrets
import socket
import subprocess
import sys
import time

import nbformat
import pytest
from conftest import ROOT, write_video
from PIL import Image
from selenium import webdriver
from selenium.common.exceptions import StaleElementReferenceException
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.ui import Select, WebDriverWait

import firenb

pytestmark = pytest.mark.slow
TOOLS = ROOT / ".tools/bin"


@pytest.fixture
def lab(tmp_path):
    """The address of a notebook that opens the explorer."""
    cell = nbformat.v4.new_code_cell("from firenb.report.explorer import Explorer\n\nExplorer()")
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=[cell], metadata=kernel), tmp_path / "try.ipynb")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port, token = free.getsockname()[1], secrets.token_hex()
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}", f"--IdentityProvider.token={token}"]
    options += ["--LabApp.news_url=None", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    options += ["--LabApp.extension_manager=readonly"]  # the default one asks PyPI
    home = {f"JUPYTER_{name}_DIR": str(tmp_path / name) for name in ("CONFIG", "DATA", "RUNTIME")}
    command = [sys.executable, "-m", "jupyterlab", *options]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | home) as server:
        while server.poll() is None and not [*tmp_path.glob("RUNTIME/jpserver-*.json")]:
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}/lab/tree/try.ipynb?token={token}"
        server.terminate()


@pytest.fixture
def browser():
    options = webdriver.FirefoxOptions()
    options.add_argument("--headless")
    options.binary_location = str(TOOLS / "FirefoxApp/firefox")
    options.set_preference("network.dns.disabled", True)  # so that it reaches nothing else
    libraries = {"LD_LIBRARY_PATH": str(TOOLS.parent / "lib"), "FONTCONFIG_PATH": str(TOOLS.parent / "etc/fonts")}
    service = webdriver.FirefoxService(str(TOOLS / "geckodriver"), env=os.environ | libraries)
    with webdriver.Firefox(options, service) as driver:
        driver.set_window_size(1200, 1000)
        yield driver


def test_upload_switch_and_slide(lab, browser, pixels, tmp_path):
    wait = WebDriverWait(browser, 120, ignored_exceptions=[StaleElementReferenceException]).until

    def find(selector):
        return wait(lambda _: browser.find_elements("css selector", selector))

    def shows(text):
        return wait(lambda _: text in find(".widget-html-content")[0].text)

    def upload(path):
        """The widget's file input is not in the page, and its dialog is the system's: catch it as it is clicked."""
        catch = "HTMLInputElement.prototype.click = function () { this.id = 'chosen'; document.body.append(this) }"
        browser.execute_script(catch)
        find("button.widget-upload")[0].click()
        (chooser,) = find("#chosen")
        browser.execute_script("arguments[0].style.display = 'block'", chooser)
        chooser.send_keys(str(path))

    def slide(number, key):
        find(".noUi-handle")[number].send_keys(key)

    browser.get(lab)
    wait(lambda _: "Idle" in find("#jp-main-statusbar")[0].text)
    ActionChains(browser).click(find(".cm-content")[0]).key_down(Keys.CONTROL).send_keys(Keys.ENTER).perform()
    ActionChains(browser).key_up(Keys.CONTROL).perform()
    shows("Choose a picture")

    Image.fromarray(pixels).save(tmp_path / "yard.png")
    upload(tmp_path / "yard.png")
    shows(f"yard.png: {firenb.load()(pixels)}")
    wait(lambda _: find("img.widget-image")[0].get_property("naturalWidth") == 240)
    if screenshot := os.environ.get("FIRENB_SCREENSHOT"):
        browser.save_screenshot(screenshot)

    Select(find(".widget-dropdown select")[0]).select_by_visible_text("shufflenet-onfire")
    verdict = firenb.load("shufflenet-onfire")(pixels)
    shows(f"yard.png: {verdict}")
    slide(0, Keys.END if verdict.has_fire else Keys.HOME)
    shows(f"yard.png: {'no ' * verdict.has_fire}fire")

    upload(write_video(tmp_path / "clip.mp4", [pixels] * 20))
    shows("clip.mp4 at 0.0 s")
    slide(2, Keys.ARROW_RIGHT)
    shows("clip.mp4 at 0.2 s")
