"""The widgets, worked in JupyterLab in Firefox. Set FIRENB_SCREENSHOT to a file's name to see it."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
import tomllib

import nbformat
import numpy as np
import pytest
from cameras import REDNESS, view
from conftest import ROOT, run_firenb, write_video
from PIL import Image
from selenium import webdriver
from selenium.common.exceptions import StaleElementReferenceException
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.ui import Select, WebDriverWait

import firenb
from firenb.data.scenes import make_blaze
from firenb.outputs.marks import saved_alarms

pytestmark = pytest.mark.slow
TOOLS = ROOT / ".tools/bin"


@pytest.fixture
def lab(tmp_path):
    """The address of a notebook, which opens what `widget.py` beside it makes."""
    cell = nbformat.v4.new_code_cell("from widget import widget\n\nwidget")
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
    paths = os.pathsep.join(filter(None, [str(TOOLS.parent / "lib"), os.environ.get("LD_LIBRARY_PATH")]))
    libraries = {"LD_LIBRARY_PATH": paths, "FONTCONFIG_PATH": str(TOOLS.parent / "etc/fonts")}
    service = webdriver.FirefoxService(str(TOOLS / "geckodriver"), env=os.environ | libraries)
    with webdriver.Firefox(options, service) as driver:
        driver.set_window_size(1280, 900)
        yield driver


def run_notebook(lab, browser):
    """Run the first cell. Gives functions that wait for a condition, and for the elements of a selector."""
    wait = WebDriverWait(browser, 120, ignored_exceptions=[StaleElementReferenceException]).until

    def find(selector):
        return wait(lambda _: browser.find_elements("css selector", selector))

    browser.get(lab)
    wait(lambda _: "Idle" in find("#jp-main-statusbar")[0].text)
    ActionChains(browser).click(find(".cm-content")[0]).key_down(Keys.CONTROL).send_keys(Keys.ENTER).perform()
    ActionChains(browser).key_up(Keys.CONTROL).perform()
    return wait, find


def test_play_mark_and_draw_zones(lab, browser, tmp_path):
    clips = [write_video(tmp_path / name, [view(True, 320, 180) for _ in range(40)]) for name in ("a.mp4", "<i>.mp4")]
    run_firenb(
        "watch", *(each.name for each in clips), "--model", REDNESS, "--out", "evidence", cwd=tmp_path, check=True
    )
    (tmp_path / "widget.py").write_text("from firenb.report.site import SiteReview\nwidget = SiteReview('evidence')")
    wait, find = run_notebook(lab, browser)

    def shows(text):
        return wait(lambda _: [each for each in find(".widget-html-content") if text in each.text])

    def press(name):
        wait(lambda _: [each for each in find("button, .lm-TabBar-tab") if each.text == name and each.is_enabled()])[
            0
        ].click()

    shows("at a.mp4")
    wait(lambda _: find("video")[0].get_property("currentTime") > 0.5)
    press("False alarm")
    shows("2 of 2"), shows("at <i>.mp4")
    press("True alarm")
    shows("marked true. 0 to go")
    assert [each.mark for each in saved_alarms(tmp_path / "evidence")] == [False, True]

    press("Zones")
    picture = wait(lambda _: [each for each in find("img.firenb-view") if each.is_displayed()])[0]
    browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", picture)
    for offset in ((-160, -90), (160, -90), (0, 90)):  # from the middle of 640×360
        ActionChains(browser).move_to_element_with_offset(picture, *offset).click().perform()
    press("Add zone")
    (zone,) = tomllib.loads(shows("[[[")[0].text.splitlines()[-1])["ignore"]
    assert np.allclose(zone, [[0.25, 0.25], [0.75, 0.25], [0.5, 0.75]], atol=0.01)
    if screenshot := os.environ.get("FIRENB_SCREENSHOT"):
        browser.save_screenshot(screenshot)


def test_upload_switch_and_slide(lab, browser, pixels, tmp_path):
    (tmp_path / "widget.py").write_text("from firenb.report.explorer import Explorer\nwidget = Explorer(['gone.onnx'])")
    wait, find = run_notebook(lab, browser)

    def shows(text):
        return wait(lambda _: text in find(".widget-html-content")[0].text)

    def upload(path):
        find(".jp-OutputArea input[type=file]")[0].send_keys(str(path))

    def choose(model):
        Select(find(".widget-dropdown select")[0]).select_by_visible_text(model)

    def slide(number, key):
        find(".noUi-handle")[number].send_keys(key)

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
