"""The review page, in headless Chromium."""

import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from ocl_jax.learner import Discovery, Group
from ocl_jax.learner.writing import review_page
from tests.learner.pictures import picture, save, write_classes, write_pile

NASTY = '</script><img src=x onerror="document.title=1">'


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        path = os.environ.get("CHROMIUM") or shutil.which("chromium")
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def page(browser):
    page, faults = browser.new_context(offline=True).new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda r: r.url.startswith(("file:", "data:", "blob:")) or faults.append(r))
    yield page
    assert not faults


def opened(page, learner):
    learner.discover(write_pile("pile", [0, 1, 2, 5, 6]), "review")
    page.goto(Path("review/index.html").absolute().as_uri())


def groups(page):
    return page.locator("#groups button").all_inner_texts()


def press(page, keys):
    for key in keys.split():
        page.keyboard.press(key)


def saved(page, learner):
    with page.expect_download() as download:
        page.keyboard.press("Control+s")
    download.value.save_as(f"review/{download.value.suggested_filename}")
    learner.update("review")
    return learner.counts()


def test_the_keyboard_names_drops_splits_merges_and_undoes(page, learner):
    opened(page, learner)
    assert page.locator("#members img").count() == 15
    assert page.locator("#known img").count() == 6
    press(page, "n a n t Enter Space ArrowRight Space d")
    assert (groups(page)[0], groups(page)[-1]) == ("Group 1: ant (13)", "Dropped (2)")
    press(page, "j Shift+ArrowRight Shift+ArrowRight s b e e Enter")
    assert groups(page)[1:3] == ["Group 2 (12)", "Group 3: bee (3)"]
    press(page, "g Home Enter Shift+M")
    assert groups(page)[:2] == ["Group 1: ant (16)", "Group 2 (12)"]
    page.reload()
    assert groups(page)[0] == "Group 1: ant (16)"
    press(page, "u")
    assert list(saved(page, learner).items())[3:] == [("ant", 13), ("bee", 3)]


def test_the_mouse_moves_images_and_corrects_a_stored_label(page, learner):
    learner.update(write_classes("wrong", {"cat": 1}, count=1, seed=7))
    opened(page, learner)
    page.click("#members div >> nth=1")
    page.click("#members div >> nth=4", modifiers=["Shift"])
    page.select_option("#target", label="Group 2")
    page.click("#move")
    page.fill("#name", "ant")
    page.click("#groups >> text=Labels that may be wrong")
    page.click("#members >> text=cat, or dog?")
    page.click("#split")
    offered = page.locator("#names option").evaluate_all("all => all.map((one) => one.value)")
    assert offered == ["cat", "dog", "owl", "ant"]
    page.keyboard.type("dog")
    assert saved(page, learner) == {"cat": 10, "dog": 11, "owl": 10, "ant": 11}


def test_the_page_warns_of_a_near_name_undoes_a_split_at_once_and_confirms_saving(page, learner):
    opened(page, learner)
    before = groups(page)
    press(page, "Space s Control+z")
    assert groups(page) == before
    press(page, "Space d")
    page.click("#groups >> text=Dropped")
    press(page, "Space n C a t Enter")
    assert "Group 3: Cat (1)" in groups(page)
    assert page.inner_text("#near") == "Spelled differently from the known class: cat"
    assert "Saved" not in page.inner_text("#status")
    saved(page, learner)
    assert "Saved as labels.csv" in page.inner_text("#status")
    press(page, "n c a t Enter")
    assert "Saved" not in page.inner_text("#status")


def test_names_stay_text(page, learner):
    learner.rename("cat", NASTY)
    save(picture(5, 98), 'pile/猫<b>",=.png')
    save(picture(5, 99), os.fsdecode(b"pile/\xff.png"))  # It must not spoil the others' encoding.
    opened(page, learner)
    for name in ('=1+1,"x"', NASTY):
        page.fill("#name", name)
        press(page, "Enter j")
    assert page.inner_text("#groups button >> nth=1").startswith(f"Group 2: {NASTY}")
    assert (page.title(), page.locator("b").count()) == ("Review of new classes", 0)
    counts = saved(page, learner)
    assert counts['=1+1,"x"'] + counts[NASTY] == 10 + 31


def test_a_group_of_5000_is_shown_whole(page, learner):
    paths = [str(path) for path in write_pile("pile", [5], count=10).iterdir()] * 500
    found = Discovery([Group(paths, [1] * 5000, 1, 1, "cat")], 5000, {})
    review_page.save(found, learner._model(), learner._folder, Path("index.html"))
    page.goto(Path("index.html").absolute().as_uri())
    press(page, "Space d a s")
    page.reload()
    assert groups(page) == ["Group 2 (4999)", "Dropped (1)"]
    assert page.locator("#members img").count() == 4999


def test_a_second_tab_follows_the_first(page, learner):
    opened(page, learner)
    other = page.context.new_page()
    other.goto(page.url)
    press(page, "n a Enter")
    other.wait_for_selector("text=Group 1: a")
    press(other, "j")
    page.reload()
    assert groups(page)[0] == "Group 1: a (15)"
