"""The pages in a real browser. `opened` fails a test in which a page logs an error or makes a request."""

import io

import PIL.Image
import pytest
from playwright.sync_api import expect

from rollout import save_trajectories
from rollout.alignment import compare, render_html
from rollout.storage.record import Interval, RecordedSync
from rollout.types import Image
from tests import stored, transcripts
from tests.browser import chromium, opened
from tests.transcripts import HOSTILE, SPELLED, T0, agent_run, sample, write, write_day
from tests.unit.test_show import show

HIGHLIGHTED = """[...CSS.highlights.get("found")].map((found) => {
    const range = new Range();
    range.setStart(found.startContainer, found.startOffset);
    range.setEnd(found.endContainer, found.endOffset);
    return String(range);
})"""
pytestmark = pytest.mark.xdist_group("browser")


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def page_of(browser, tmp_path):
    def open_page(path, *options):
        show(path, "--html", file := tmp_path / "page.html", *options)
        return opened(browser, file)

    return open_page


def traces(page, chart, field):
    return page.evaluate("([id, field]) => byId(id).data.map((trace) => trace[field])", [chart, field])


def test_the_charts_draw_the_runs_figures_and_lead_to_its_groups(page_of, tmp_path):
    write_day(tmp_path / "run", [1, 2, 3])
    write_day(tmp_path / "run", [3, 4], at=T0 + 100)
    with page_of(tmp_path / "run") as page:
        expect(page.locator("#by-step .js-plotly-plot")).to_have_count(5)
        assert traces(page, "chart-reward", "x")[:2] == [[1, 2, 3], [3, 4]]
        assert traces(page, "chart-reward", "y")[0] == pytest.approx([2.5 / 6, 3.5 / 6, 4.5 / 6])
        assert traces(page, "time-steps", "name") == ["tools", "sync", "trainer"]
        page.select_option("#time-view", "engines")
        assert traces(page, "time-steps", "y") == [[15] * 5, [5] * 5]
        assert [len(x) for x in traces(page, "running", "x")][1] == 5
        assert len(set(traces(page, "runs", "y")[3])) == 30
        expect(page.locator("#left-out")).to_be_empty()

        page.locator("#chart-reward .trace").nth(1).locator(".point").last.click(force=True, delay=150)
        expect(page.locator(".group > summary b")).to_have_text(["step 4"] * 2)
        assert len(set(traces(page, "runs", "y")[3])) == 6
        page.locator("#runs .bars").nth(3).locator(".point path").last.click(force=True, delay=150)
        expect(page.locator(".group[open]")).not_to_have_count(0)


def test_the_filters_choose_groups(page_of, tmp_path):
    with page_of(write_day(tmp_path / "run", range(15))) as page:
        groups = page.locator(".group")
        expect(groups).to_have_count(25)
        page.click("#more")
        expect(groups).to_have_count(30)
        page.fill("[name=first]", "2")
        page.fill("[name=last]", "4")
        expect(groups).to_have_count(6)
        page.select_option("[name=fate]", "taken")
        expect(groups).to_have_count(3)
        page.fill("[name=least]", "0.5")
        page.fill("[name=most]", "0.5")
        expect(groups.locator("> summary b")).to_have_text(["step 4", "step 3"])
        expect(page.locator("article:not(.unmatched) .reward")).to_have_text(["reward 0.5"])
        page.click("[type=reset]")
        expect(groups).to_have_count(25)
        page.fill("[name=text]", "BIN 17?")
        expect(groups.locator("> summary b")).to_have_text(["step 8"])
        page.fill("[name=text]", "it is 9")  # several tokens of a discarded reply
        expect(page.locator("article.unmatched")).to_have_count(3)
        assert page.evaluate(HIGHLIGHTED) == ["It is 9"]
        page.fill("[name=text]", "(nowhere")
        expect(page.locator("#count")).to_contain_text("0 of the 30 groups")


def test_a_group_has_its_whole_prompt_once_and_its_forks_side_by_side(page_of, tmp_path):
    question = "A long one. " * 500 + "The end."
    with page_of(write(tmp_path / "run", [({}, agent_run(question, run_id="one"))])) as page:
        prompt = page.locator(".block.prompt[data-role=user]")
        prompt.get_by_role("button").click()
        expect(prompt).to_contain_text(question)
        first, second = page.locator("article").all()
        assert first.bounding_box()["y"] == second.bounding_box()["y"]
        expect(second.locator("header")).to_contain_text("leaf 2 of 2 · fork: retry")
        first.get_by_text("before the fork").click()
        expect(first.get_by_text("tool call · shared with trajectory 1")).to_be_visible()

        def colours():
            script = "(spans) => new Set(spans.map((span) => getComputedStyle(span).backgroundColor)).size"
            return second.locator(".sampled .tokens span").evaluate_all(script)

        assert colours() == 2
        page.select_option("#colour", "logprob")
        assert colours() > 10


def test_a_long_agents_tokens_get_their_colours_as_they_come_into_view(page_of, tmp_path):
    leaves = agent_run(calls=150, answers=["There are 7."], run_id="one")
    with page_of(write(tmp_path / "run", [({}, leaves)])) as page:
        last = page.locator(".block.sampled .tokens").last
        assert last.text_content() == "There are 7." and last.locator("span").count() == 0
        page.get_by_text("Go to its end").click()
        expect(last.locator("span")).to_have_count(len(transcripts.encode("There are 7.")))
        page.fill("[name=text]", "there are")
        expect(page.locator(".block.found")).to_be_in_viewport()


def test_users_text_stays_text(page_of, tmp_path):
    text = HOSTILE + "<!--<script>%{x}"
    fields = {"run_id": text, "fork": text, "error": text, "metadata": {"a": text}, "rewards": {text: 1.0}}
    run = sample(text, text, **fields)
    run.timings = [run.timings[0]._replace(engine=text)]
    events = [RecordedSync(1, T0 + 1, 1, 1, adapter=text), Interval(T0, T0 + 1, 0, None, {text: 1.0}, {})]
    folder = write(tmp_path / "<img src=x>", [({"version": 0}, [run])], events, model=text)
    with page_of(folder) as page:
        assert page.locator("img, a").count() == 0 and page.locator("script").count() == 4
        for place in (".block.sampled", ".block.prompt[data-role=user]", ".error", ".writers", ".errors"):
            expect(page.locator(place)).to_contain_text(SPELLED)
        expect(page.locator("#chart-part .legendtext")).to_have_text("</script><script>alert(…")
        expect(page.locator("#time-whole .legendtext").last).to_contain_text(SPELLED)
        for chart, curve in (("chart-part", 0), ("runs", 3), ("running", 1)):
            page.evaluate(
                "([id, n]) => Plotly.Fx.hover(id, [{curveNumber: n, pointNumber: 0}])", [chart, curve]
            )
            expect(page.locator(f"#{chart} .hovertext")).to_contain_text('<a href="x">y</a>')
        assert page.locator("img, a").count() == 0 and page.title() == folder.name


def test_the_page_says_what_it_left_out(page_of, tmp_path):
    with page_of(write_day(tmp_path / "run", range(3)), "--page-mb", 0) as page:
        expect(page.locator("#left-out")).to_contain_text("has 1 of 6 groups, and leaves out 5")
        assert traces(page, "chart-reward", "x")[0] == [0, 1, 2]
    with page_of(tmp_path / "run", "--steps", "7:") as page:
        expect(page.locator("#group-list")).to_contain_text("None here")


@pytest.mark.parametrize("version", [stored.V1, stored.V4], ids=lambda path: path.name)
def test_a_plain_file_has_a_page(page_of, version):
    with page_of(version / "trajectories.parquet") as page:
        expect(page.locator("body")).to_contain_text("It has no tokenizer")
        for group in page.locator(".group:not([open]) > summary").element_handles():
            group.click()
        expect(page.locator("article")).to_have_count(int(page.inner_text(".figures div:nth-child(3) b")))


def test_an_image_is_shown(page_of, tmp_path):
    PIL.Image.new("RGB", (640, 100)).save(file := io.BytesIO(), "PNG")
    run = sample()
    run.prompt_ids[:0] = [5] * 4
    run.images = [Image(0, 4, 5, file.getvalue(), "{}")]
    save_trajectories(tmp_path / "run.parquet", [run])
    with page_of(tmp_path / "run.parquet") as page:
        expect(page.locator("article img")).to_have_js_property("naturalWidth", 320)
        expect(page.locator(".block.prompt")).to_contain_text("[image of 4 tokens]")


def test_the_audits_page_has_the_same_blocks(browser, tmp_path):
    leaves = agent_run(HOSTILE, run_id="one")
    (file := tmp_path / "audit.html").write_text(
        render_html(compare(leaves, leaves), tokenizer=transcripts.tokenizer())
    )
    with opened(browser, file) as page:
        expect(page.locator(".block.prompt[data-role=user]").first).to_contain_text(SPELLED)
        expect(page.locator(".block.shared")).to_have_count(2)
        expect(page.locator(".block.shared").first).to_have_css("border-left-style", "dotted")
