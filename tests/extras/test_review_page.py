"""The review page, in headless Chromium."""

import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from ocl_jax.learner import Discovery, Group
from ocl_jax.learner.writing import review
from tests.learner.pictures import picture, save, write_classes, write_pile

NASTY = '</script><img src=x onerror="document.title=1">'
OFFLINE = [
    "--disable-quic",
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        path = os.environ.get("CHROMIUM") or shutil.which("chromium")
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


@pytest.fixture
def page(browser):
    page, faults = browser.new_context(offline=True).new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda r: r.url.startswith(("file:", "data:", "blob:")) or faults.append(r))
    yield page
    assert not faults


def opened(page, learner, out="review"):
    learner.discover(write_pile("pile", [0, 1, 2, 5, 6]), out)
    page.goto(Path(out, "index.html").absolute().as_uri())


def groups(page):
    return page.locator("#groups button").all_inner_texts()


def press(page, keys):
    for key in keys.split():
        page.keyboard.press(key)


def saved(page, learner):
    with page.expect_download() as download:
        page.keyboard.press("Control+s")
    download.value.save_as(f"review/{download.value.suggested_filename}")
    assert download.value.suggested_filename in page.inner_text("#status")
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
    press(page, "n c a t Enter")
    assert "Saved" not in page.inner_text("#status")


def test_names_stay_text(page, learner):
    learner.rename("cat", NASTY)
    save(picture(5, 98), 'pile/猫<b>",=.png')
    save(picture(5, 99), os.fsdecode(b"pile/\xff.png"))
    opened(page, learner)
    for name in ('=1+1,"x"', NASTY):
        page.fill("#name", name)
        press(page, "Enter j")
    assert page.inner_text("#groups button >> nth=1").startswith(f"Group 2: {NASTY}")
    assert (page.title(), page.locator("b").count()) == ("Review of new classes", 0)
    counts = saved(page, learner)
    assert counts['=1+1,"x"'] + counts[NASTY] == 10 + 32


def test_a_group_of_5000_is_shown_whole(page, learner):
    paths = [str(path) for path in write_pile("pile", [5], count=10).iterdir()] * 500
    found = Discovery([Group(paths, [1] * 5000, 1, 1, "cat")], 5000, {})
    review.save(found, learner._model(), learner._folder, Path("review"))
    page.goto(Path("review/index.html").absolute().as_uri())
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


def test_two_reviews_of_one_pile_keep_their_own_work(page, learner):
    opened(page, learner, "first")
    first = page.url
    press(page, "n a Enter")
    opened(page, learner, "second")
    assert groups(page)[0] == "Group 1 (15)"
    press(page, "n b Enter")
    page.goto(first)
    assert groups(page)[0] == "Group 1: a (15)"


def test_unsaved_work_outlasts_another_discovery_in_the_same_folder(page, learner):
    opened(page, learner)
    press(page, "n a Enter Space d j n b Enter")
    for pile in (write_pile("other", [0, 1, 2, 5, 7]), write_pile("pile/more", [5, 6], 5, seed=3)):
        learner.discover(pile, "review")
        page.reload()
        assert groups(page)[:2] == ["Earlier group 1: a (14)", "Earlier group 2: b (15)"]
        press(page, "j")
    page.wait_for_function(
        "() => [...document.querySelectorAll('#members img')].every((i) => i.naturalWidth)"
    )
    assert list(saved(page, learner).items())[3:] == [("a", 14), ("b", 15)]
    next(Path("review").glob("labels*")).unlink()
    learner.discover("other", "review")
    page.reload()
    assert not any("Earlier" in title for title in groups(page))


def test_a_later_save_takes_back_what_an_earlier_one_taught(page, learner):
    opened(page, learner)
    press(page, "n a Enter j n b Enter")
    assert list(saved(page, learner).items())[3:] == [("a", 15), ("b", 15)]
    press(page, "n Delete Enter k Space d")
    assert "Labels to take back: 16" in page.inner_text("#status")
    assert list(saved(page, learner).items())[3:] == [("a", 14)]
    assert len(list(Path("review").glob("labels*"))) == 2


def test_dropping_a_suspect_takes_its_label_back(page, learner):
    learner.update(write_classes("wrong", {"cat": 1}, count=1, seed=7))
    opened(page, learner)
    page.click("#groups >> text=Labels that may be wrong")
    press(page, "Space d")
    assert saved(page, learner)["cat"] == 10
    learner.update("wrong")
    assert learner.counts()["cat"] == 10


def test_an_image_is_enlarged_in_its_own_shape_even_without_its_file(page, learner):
    save(picture(5, 0).resize((1200, 600)), "a #1/wide%.png")
    found = Discovery([Group(["a #1/wide%.png"], [1], 1, 1, "cat")], 1, {})
    review.save(found, learner._model(), learner._folder, Path("review"))
    for width in (1200, 512):
        page.goto(Path("review/index.html").absolute().as_uri())
        page.dblclick("#members div")
        shown = "document.querySelector('#viewer img')"
        page.wait_for_function(f"() => {shown}.naturalWidth == {width}")
        assert page.evaluate(f"{shown}.naturalHeight") == width / 2
        press(page, "Escape")
        assert page.is_hidden("#viewer")
        shutil.rmtree("a #1", ignore_errors=True)


def test_escape_discards_a_name_and_an_undo_can_be_redone(page, learner):
    opened(page, learner)
    press(page, "n a Enter n b Escape")
    assert (groups(page)[0], page.input_value("#name")) == ("Group 1: a (15)", "a")
    press(page, "Space d Control+z Control+z Control+Shift+z")
    assert groups(page)[0] == "Group 1: a (15)"
    press(page, "Control+Shift+z")
    assert groups(page)[0] == "Group 1: a (14)"


def test_moves_are_told_and_keep_their_target(page, learner):
    opened(page, learner)
    page.select_option("#target", label="Dropped")
    page.click("#groups >> text=Dropped")
    page.click("#groups >> text=Group 1")
    press(page, "Space m")
    assert page.inner_text("#notice") == "Dropped 1 image."
    page.select_option("#target", label="Group 2")
    page.focus("#members")
    press(page, "j k Space m Space m")
    assert page.inner_text("#notice") == "Moved 1 image to Group 2."
    assert groups(page)[:2] == ["Group 1 (12)", "Group 2 (17)"]


def test_the_page_says_what_becomes_of_a_name(page, learner):
    learner.rename("cat", "lion")
    learner.remove("owl")
    opened(page, learner)
    for name in ("Ignore", "#N/A", "owl"):
        page.fill("#name", name)
        assert page.inner_text("#hint").startswith("Not learned: ")
        press(page, "Control+s")
        assert page.inner_text("#notice").startswith("Nothing to save")
    page.fill("#name", "cat")
    assert "will be learned as lion" in page.inner_text("#hint")
    assert saved(page, learner) == {"lion": 25, "dog": 10}
