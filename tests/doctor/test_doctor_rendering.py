"""The three forms of a report."""

import io
import json
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

from doctor_records import job, leaking

from flatload.doctor.diagnosis import diagnose
from flatload.doctor.rendering.page import page
from flatload.doctor.rendering.terminal import show
from flatload.doctor.report import ThreadStack

ODD_NAME = "cache['<b id=x>[bold red]{{ 6 * 7 }}\x1b[2J']"


def in_terminal(report):
    text = io.StringIO()
    show(report, text)
    return text.getvalue()


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_terminal_report_leads_with_the_verdict():
    text = in_terminal(diagnose(leaking()))
    assert text.lstrip().startswith("flatload doctor: growing.")
    parts = [
        "1.17 GiB a minute",
        "about 5 minutes",
        "25% of the time",
        "1. main-growth",
        "del history[:-",
        "Footprint in",
    ]
    positions = [text.index(part) for part in parts]
    assert positions == sorted(positions)


def test_the_program_s_names_stay_text():
    report = diagnose(leaking(ODD_NAME))
    spelled = ODD_NAME.replace("\x1b", r"\x1b")
    text, html = in_terminal(report), Page(page(report))
    assert spelled in text and "\x1b" not in text
    assert spelled in html.text and ("b", {"id": "x"}) not in html.tags


def test_stacks_and_details_are_shown_and_stay_text():
    report = diagnose(leaking())
    stack = ThreadStack("worker", (7, 8), ODD_NAME, "sleeping", (f"frame {ODD_NAME}",))
    finding = replace(report.findings[0], stacks=(stack,), details=(f"detail {ODD_NAME}",))
    report, spelled = replace(report, findings=(finding,)), ODD_NAME.replace("\x1b", r"\x1b")
    for text in (in_terminal(report), Page(page(report)).text):
        assert all(f"{start} {spelled}" in text for start in ("Worker 7, 8,", "frame", "detail"))


def test_the_page_has_its_chart_and_needs_nothing_else():
    html = Page(page(diagnose(job(worker=lambda time: int(time * 2**24)))))
    tags = {tag for tag, _ in html.tags}
    assert "svg" in tags and not tags & {"script", "link", "img", "iframe"}
    links = [value for _, attributes in html.tags for name, value in attributes.items() if name.endswith("href")]
    assert all(link.startswith("#") for link in links)
    assert "training process" in html.text and "workers, allocated" in html.text
    lower, upper = (attributes["points"].split() for tag, attributes in html.tags if tag == "polygon")
    assert upper[len(upper) // 2 :] == lower[: len(lower) // 2][::-1] and upper[len(upper) // 2 - 1] == "100.00,0.00"


def test_the_timeline_adds_up_to_the_footprint():
    record = job(worker=lambda time: int(time * 2**24), shared=lambda time: 2**20)
    assert diagnose(record).timeline.totals() == [sample.footprint for sample in record.samples]


def test_json_still_has_all_that_format_1_stored():
    stored = json.loads((Path(__file__).parent / "report_format_1.json").read_text())
    written = json.loads(json.dumps(diagnose(leaking()).to_dict()))

    def assert_same_shape(old, new):
        assert type(new) is type(old)
        if isinstance(old, dict):
            for key in old:
                assert_same_shape(old[key], new[key])
        elif isinstance(old, list) and old:
            assert_same_shape(old[0], new[0])

    assert_same_shape(stored, written)
    assert (written["format"], written["verdict"]) == (stored["format"], stored["verdict"]) == (1, "growing")
    assert written["findings"][0]["cause"] == stored["findings"][0]["cause"]
