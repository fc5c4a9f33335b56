"""The explorer, worked in JupyterLab in Firefox. Set FIRENB_SCREENSHOT to a file's name to see it."""

import os
import secrets
import shutil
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
from firenb.data.scenes import make_blaze

pytestmark = pytest.mark.slow
TOOLS = ROOT / ".tools/bin"


@pytest.fixture
def lab(tmp_path):
    """The address of a notebook that opens the explorer."""
    cell = nbformat.v4.new_code_cell("from firenb.report.explorer import Explorer\n\nExplorer(['gone.onnx'])")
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
        driver.set_window_size(1280, 900)
        yield driver


def test_upload_switch_and_slide(lab, browser, pixels, tmp_path):
    wait = WebDriverWait(browser, 120, ignored_exceptions=[StaleElementReferenceException]).until

    def find(selector):
        return wait(lambda _: browser.find_elements("css selector", selector))

    def shows(text):
        return wait(lambda _: text in find(".widget-html-content")[0].text)

    def upload(path):
        find(".jp-OutputArea input[type=file]")[0].send_keys(str(path))

    def choose(model):
        Select(find(".widget-dropdown select")[0]).select_by_visible_text(model)

    def slide(number, key):
        find(".noUi-handle")[number].send_keys(key)

    browser.get(lab)
    wait(lambda _: "Idle" in find("#jp-main-statusbar")[0].text)
    ActionChains(browser).click(find(".cm-content")[0]).key_down(Keys.CONTROL).send_keys(Keys.ENTER).perform()
    ActionChains(browser).key_up(Keys.CONTROL).perform()
    shows("gone.onnx cannot be loaded")
    choose("ember")
    shows("Choose a picture")

    Image.fromarray(make_blaze(0, 2600).pixels[:, :1500]).save(portrait := tmp_path / "portrait.bmp")
    assert portrait.stat().st_size > 10 * 2**20, "Jupyter's limit on one message"
    upload(portrait)
    shows("portrait.bmp\nfire: the probability")
    (picture,) = find("img.widget-image")
    wait(lambda _: picture.get_property("naturalHeight") == 800)
    slider = find(".widget-slider")[0].rect
    assert picture.rect["x"] >= slider["x"] + slider["width"] and picture.rect["height"] <= 480
    if screenshot := os.environ.get("FIRENB_SCREENSHOT"):
        browser.save_screenshot(screenshot)

    choose("shufflenet-onfire")
    Image.fromarray(pixels).save(yard := tmp_path / "yard.png")
    upload(yard)
    shows(f"fire, {firenb.load('shufflenet-onfire')(pixels).fire:.3f}")
    slide(0, Keys.HOME)
    shows("0.010")

    find(".widget-text input")[0].send_keys('"later.png"', Keys.ENTER)
    shows("cannot be read")
    shutil.copy(yard, tmp_path / "later.png")
    find(".widget-text input")[0].send_keys(Keys.ENTER)
    shows('"later.png"\n')
    upload(yard)  # the same file as last time
    shows("yard.png\n")

    upload(write_video(tmp_path / "clip.mp4", [pixels] * 20))
    shows("clip.mp4 at 0.0 s")
    slide(3, Keys.ARROW_RIGHT)
    shows("clip.mp4 at 0.2 s")

    choose("gone.onnx")
    shows("cannot be loaded")
    assert not picture.is_displayed()
