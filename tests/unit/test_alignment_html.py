"""Pages and terminal text show model output as text, whatever it holds."""

from dataclasses import replace
from html.parser import HTMLParser

import numpy as np

from rollout.alignment import AuditReport, Finding, audit, compare, render_html, version_text
from rollout.alignment.recorded import Record, SpilledErrors
from rollout.show.decoder import TokenDecoder
from rollout.types import Resume, Trajectory
from tests import tiny, transcripts

TOKENIZER = tiny.make_tokenizer()
HOSTILE = '"><script>alert(1)</script><img src=x> [bold]\x1b[2J\u202e é€😀'


def sample(text, **fields):
    ids = TOKENIZER.encode(text, add_special_tokens=False)
    versions = [0] * 3 + [1] * (len(ids) - 3)
    return Trajectory(ids, ids, [-1.0] * len(ids), versions, resumes=[Resume(3, "pause", True)], **fields)


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def count(self, style):
        return sum(tag != "path" and style in attrs.get("class", "").split() for tag, attrs in self.tags)


def test_all_outside_text_stays_text():
    run = sample(HOSTILE, error=HOSTILE)
    report = compare([run], [run])
    report.findings.append(Finding(0, 4, HOSTILE, "replay", HOSTILE + "!"))
    report.inconclusive.append(HOSTILE)
    markup = render_html(
        {HOSTILE: report},
        tokenizer=TOKENIZER,
        title=HOSTILE,
        table=[[HOSTILE], [HOSTILE]],
        not_checked=[HOSTILE],
    )
    page = Page(markup)
    assert not {"script", "img"} & {tag for tag, _ in page.tags}
    assert all(attrs.get("href", "#").startswith(("#", "data:")) for _, attrs in page.tags)
    assert page.text.count("<script>alert(1)</script><img src=x> [bold]\\x1b[2J\\u202e é€😀") == 14
    assert (page.count("resume"), page.count("bad"), page.count("v0")) == (2, 2, 4)  # each also in the legend


def test_a_large_run_shows_findings_first_and_says_what_it_left_out():
    samples = [sample("a short one")] * 19_999 + [sample("long " * 2000)]
    errors = [np.full(len(s.token_ids), 1e-6, np.float32) for s in samples]
    markup = render_html(AuditReport(samples, errors, [Finding(19_999, 5000, "lost", "rescore", "")]))
    page = Page(markup)
    assert next(attrs["id"] for tag, attrs in page.tags if tag == "article") == "s0-19999"
    assert "Showing 120 of 20,000" in page.text
    assert "4,800 earlier tokens" in page.text
    assert len(markup) < 1 << 20


def test_a_fork_shows_the_whole_prompt_its_own_heading_and_whose_its_shared_turns_are():
    question = "The start of it. " + "And so on. " * 200
    leaves = transcripts.agent_run(question, run_id="one")
    page = Page(render_html(compare(leaves, leaves), tokenizer=transcripts.tokenizer()))
    first, second = page.text.split("Trajectory ")[1:]
    assert transcripts.SYSTEM in first and question in first
    assert "It has the prompt of trajectory 0" in second
    assert "leaf 1 of 2" in first and "leaf 2 of 2 · fork: retry" in second
    assert "tool call · shared with trajectory 1" in first and "tool call · sampled" in second
    assert first.count("environment") == second.count("environment") == 1  # the tool's result

    alone = Page(render_html(compare(leaves[:1], leaves[:1]), tokenizer=transcripts.tokenizer()))
    assert "environment" not in alone.text.split("Trajectory 0")[1]


def test_the_page_of_a_folder_reads_again_only_what_it_shows(tmp_path):
    runs = [({}, transcripts.agent_run(run_id=str(number))) for number in range(50)]
    samples, errors = Record(transcripts.write(tmp_path, runs)), SpilledErrors()
    for position, (_, each) in enumerate(samples.read()):
        errors[position] = np.full(len(each.token_ids), 1e-6)
    report = AuditReport(samples, errors, [Finding(60, 0, "lost", "rescore", "")])
    page = Page(render_html(report, tokenizer=transcripts.tokenizer()))
    assert "Showing 1 of 100" in page.text and "shared with trajectory 61" in page.text
    assert f"{sum(map(len, errors)):,} tokens" in page.text


def test_damaged_and_empty_reports_render():
    run = sample("some text")
    damaged = [replace(run, logprobs=[None]), replace(run, versions=[]), replace(run, token_ids=[-5, 10**9])]
    page = Page(render_html({"damaged": audit(damaged, {}), "empty": audit([], {})}, tokenizer=TOKENIZER))
    assert page.count("faulty") == 3
    assert "[1000000000]" in page.text
    assert "there was no token to compare" in page.text


def test_terminal_text_is_coloured_by_version_and_harmless():
    text = version_text(sample("abc\x1b[2J\r[red]é\nd"), TOKENIZER, one_line=True, mark="|")
    assert text.plain == "abc|\\x1b[2J\\r[red]é↵d"
    assert [span.style for span in text.spans][:5] == ["cyan"] * 3 + ["bold", "yellow"]


def test_pieces_join_to_the_text():
    pieces = TokenDecoder.of(TOKENIZER).pieces
    ids = TOKENIZER.encode("the é€😀 end", add_special_tokens=False)
    assert "".join(pieces(ids)) == "the é€😀 end"
    broken = ids[:3] + ids[4:]
    assert "".join(pieces(broken)) == TOKENIZER.decode(broken)
