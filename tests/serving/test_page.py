"""Every tab, in a real Chromium."""

import re
import shutil
from unittest import mock

import pytest
from playwright.sync_api import expect, sync_playwright

import lit_ctg
from lit_ctg.methods.critic.generator import Critic
from lit_ctg.methods.critic.page import whole_words
from tests.serving.conftest import serving, stepwise, wait_for

CONFIGS = {
    "cheerful": "critic/sentiment",
    "topics": "critic/topic",
    "editor": "scope/sentiment",
    "abstracts": "gspt_cvae/arxiv",
    "paraphrases": "lingconv/paraphrase",
    "fudge": "baselines/fudge",
}
MARKUP = "<img src=x onerror=alert(1)> **bold**"
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def page(load):
    models = {name: load(config) for name, config in CONFIGS.items()}
    models["paraphrases"].generation = models["paraphrases"].generation.replace(faithful=False, same_meaning=0)
    with serving(models) as (_, address), sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, answered = browser.new_page(viewport={"width": 1400, "height": 1200}), []
        page.on("response", lambda response: answered.append(response.url))
        page.set_default_timeout(30_000)
        page.goto(address)
        yield page
        assert all(url.startswith((address, "data:", "blob:")) for url in answered)
        assert not page.locator("img[src=x]").count()
        browser.close()


def tab(page, name):
    page.get_by_role("tab", name=name, exact=True).click()


def field(page, label):
    return page.get_by_label(label).locator("visible=true").first


def press(page, name):
    page.get_by_role("button", name=name, exact=True).locator("visible=true").click()


def shows(page, label, text):
    expect(field(page, label)).to_have_value(text.replace("\r", "\n"))


def test_critics_steer_beside_plain_text(page, trained):
    tab(page, "cheerful + topics")
    field(page, re.compile(r"^\s*Topic")).fill("law")
    field(page, "number input for Strength of cheerful").fill("0.5")
    press(page, "Write")
    panel = lit_ctg.load([trained("critic/sentiment"), trained("critic/topic")], dtype="float64")
    plain, steered = panel.generate("The hotel was", "law", strength=[0, 1], mix=[0.5, 1])
    shows(page, "Plain", plain.text)
    shows(page, "Steered", steered.text)
    word = max(re.findall(r"[A-Za-z0-9]+", steered.text), key=len)
    expect(page.locator(".block", has_text="The critic's value").last.locator(".textfield")).to_contain_text(word)
    field(page, re.compile(r"^\s*Topic")).fill("")
    press(page, "Write")
    expect(page.get_by_test_id("toast-body")).to_contain_text("topic")


def test_scope_shows_each_block(page, load):
    tab(page, "editor")
    field(page, "Prompt").fill("The film")
    field(page, "number input for New tokens").fill("12")
    press(page, "Write")
    shows(page, re.compile(r"^\s*Text"), load("scope/sentiment").generate("The film", max_new_tokens=12)[0].text)
    for label in ("Each block as drafted", "Each block as edited"):
        expect(page.locator(".block", has_text=label).last).to_contain_text("2. ")


def test_gspt_samples_between_two_examples(page, load):
    tab(page, "abstracts")
    field(page, "Example A").fill("So dull.")
    field(page, "Example B").fill("A lovely trip.")
    field(page, "number input for From example A to example B").fill("0.25")
    press(page, "Write")
    for row in load("gspt_cvae/arxiv").generate(
        "A New Approach", "So dull.", towards="A lovely trip.", blend=0.25, num_samples=3
    ):
        shows(page, f"Sample {row.sample + 1}", row.text)


def test_lingconvs_modes_and_tools(page, load):
    def paraphrased(source, control=None, **options):
        results = load("lingconv/paraphrase").generate(source, control, faithful=False, same_meaning=0, **options)
        shows(page, re.compile(r"^\s*Paraphrase\s*$"), "\n".join(result.text for result in results))

    tab(page, "paraphrases")
    field(page, "Examples").click()
    page.get_by_role("option", name="How can I sleep better?").click()
    shows(page, re.compile(r"^\s*Source"), "How can I sleep better?")
    field(page, re.compile(r"^\s*Source")).fill(MARKUP)
    press(page, "Change the level")
    paraphrased(MARKUP, level="simpler")
    expect(page.locator(".block", has_text="Words that changed").last).to_contain_text("onerror")
    expect(page.get_by_text("Unique lexical words").locator("visible=true").first).to_be_visible()
    expect(field(page, "trace")).to_have_value(re.compile(r"\[returned, error"))

    field(page, re.compile(r"^\s*Source")).fill(source := "The film number 3 was good.")
    tab(page, "Random")
    press(page, "Paraphrase at random")
    paraphrased(source, num_samples=3)
    tab(page, "Match a sentence")
    field(page, re.compile(r"^\s*Reference")).fill("It is.")
    field(page, "Gradient line search").check()
    press(page, "Match it")
    paraphrased(source, "It is.", quality_control="search")

    tab(page, "Manual")
    words = field(page, re.compile("^number input for words$"))
    field(page, re.compile(r"^\s*Words\s*$")).check()
    press(page, "Impute the rest")
    expect(field(page, "Stop words")).to_be_checked()
    press(page, "Copy the source's")
    expect(words).to_have_value("6")
    press(page, "Add ε")
    expect(words).not_to_have_value("6")
    expect(field(page, "Corrections to the sliders")).to_have_value(re.compile("became"))
    for name in ("Subtract ε", "Random target"):
        before = field(page, "Corrections to the sliders").input_value()
        press(page, name)
        expect(field(page, "Corrections to the sliders")).not_to_have_value(before)
    field(page, "Take the attributes").fill("The cat sat.")
    press(page, "Compute")
    expect(field(page, "Corrections to the sliders")).to_have_value(re.compile("words: 3 became"))
    field(page, "Approximate").check()
    press(page, "Compute")
    expect(field(page, "Corrections to the sliders")).not_to_have_value(re.compile("characters: 10 became"))
    field(page, re.compile(r"^\s*Source")).fill(source := "The trip number 9 was poor.")
    press(page, "Paraphrase to the sliders")
    expect(page.locator(".block", has_text="Words that changed").last).to_contain_text("trip")


def test_any_other_method_has_a_plain_tab(page, load):
    tab(page, "fudge")
    press(page, "Write")
    shows(page, "Steered", load("baselines/fudge").generate("The hotel was")[0].text)


def test_the_last_action_wins_and_stop_stops(page, load):
    def begun(steps, prompt):
        field(page, "Prompt").fill(prompt)
        field(page, "Prompt").press("Enter")
        while not any(row.prompt.content == prompt for step in steps for row in step):
            allowed.release()
            page.wait_for_timeout(200)
        return [row for step in steps for row in step if row.prompt.content == prompt]

    tab(page, "abstracts")
    field(page, "number input for New tokens").fill("60")
    with stepwise() as (steps, allowed):
        for rows in (begun(steps, "First"), begun(steps, "Second")):
            if rows[0].prompt.content == "Second":
                press(page, "Stop")
                page.wait_for_timeout(1000)
                allowed.release(2)
            wait_for(lambda rows=rows: rows[0].finish_reason == "cancelled")
        begun(steps, "Third")
        for name, text in (("Example A", "So dull."), ("Example B", "A lovely trip.")):
            field(page, name).fill(text)
        field(page, "number input for From example A to example B").fill("0.7")
        field(page, "range slider for From example A").press("ArrowRight")
    options = {"towards": "A lovely trip.", "blend": 0.75, "num_samples": 3, "max_new_tokens": 60}
    for row in load("gspt_cvae/arxiv").generate("Third", "So dull.", **options):
        shows(page, f"Sample {row.sample + 1}", row.text)


def test_colours_follow_the_chosen_critic(page):
    tab(page, "cheerful + topics")
    field(page, re.compile(r"^\s*Topic")).fill("law")
    press(page, "Write")
    coloured = page.locator(".block", has_text="The critic's value").last
    expect(coloured.locator(".textfield")).to_be_visible()
    with mock.patch.object(Critic, "values", lambda critic, *_: [("by topics" if critic.topics else "by mood", 1)]):
        for name, shown in (("topics", "by topics"), ("cheerful", "by mood")):
            page.get_by_role("radio", name=name).check()
            expect(coloured).to_contain_text(shown)


def test_messages_speak_of_the_pages_own_fields(page):
    tab(page, "editor")
    expect(page.get_by_text("ScoPE on gpt2 steers to positive sentiment")).to_be_visible()
    field(page, "number input for Strength").fill("0")
    field(page, "Prompt").press("Enter")
    expect(page.locator(".block", has_text="Each block as edited").last).to_contain_text("nothing is edited")
    for name, text, message in (("Prompt", "word " * 200, "Shorten Prompt"), ("Seed", "", "Seed is empty")):
        field(page, name).fill(text)
        press(page, "Write")
        expect(page.get_by_test_id("toast-body").filter(has_text=message)).to_be_visible()


def test_the_page_works_again_after_going_offline_and_after_a_restart(page, load):
    def writes(prompt):
        field(other, "Prompt").fill(prompt)
        press(other, "Write")
        shows(other, "Steered", models["fudge"].generate(prompt)[0].text)

    models, other = {"fudge": load("baselines/fudge")}, page.context.browser.new_page()
    with serving(models) as (_, address):
        other.goto(address)
        writes("One")
        other.context.set_offline(True)
        press(other, "Write")
        expect(other.get_by_test_id("toast-body").first).to_contain_text("onnection")
        other.context.set_offline(False)
        other.wait_for_timeout(4000)
        writes("Two")
    press(other, "Write")
    expect(other.get_by_test_id("toast-body").first).to_contain_text("onnection")
    with serving(models, port=int(address.rpartition(":")[2])):
        other.wait_for_timeout(4000)
        writes("Three")
        other.close()


def test_a_word_of_several_tokens_has_one_colour():
    values = [("Munch", 0.1), ("kin", 0.9), (",", 0.5), (" caf", 0.2), ("é", 0.3), (" 你", 0.4), ("好", 0.6)]
    assert whole_words(values) == [("Munchkin", 0.9), (",", 0.5), (" café", 0.3), (" 你", 0.4), ("好", 0.6)]
