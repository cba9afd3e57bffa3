from html.parser import HTMLParser

from outlast.report.page import render_page
from outlast.report.summary.figures import build_report
from outlast.run.journal import events as ev
from support.journals import running

MARKUP = '</pre><script>alert(1)</script><img src="x" onerror="alert(1)">{{ 7*7 }}'


class Page(HTMLParser):
    def __init__(self, stories):
        super().__init__()
        ledgers = {name: story.ledger() for name, story in stories.items()}
        self.source = render_page(
            ledgers, {n: build_report(each, 2) for n, each in ledgers.items()}
        )
        self.tags, self.text = [], ""
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def paths(self, style):
        return [a["d"] for tag, a in self.tags if tag == "path" and a["class"] == style]


def test_whatever_a_log_or_a_name_says_stays_text_and_nothing_is_fetched():
    story = running().train(9).fail(1, nodes=[MARKUP], evidence=[MARKUP])
    story.add(ev.Evaluated(9, {MARKUP: 2.0}, 0)).add(ev.Scored(9, {MARKUP: 0.5}))
    page = Page({MARKUP: story, "other": running().train(3)})
    assert page.text.count(MARKUP) >= 4
    assert not {"script", "img", "link", "iframe"} & {tag for tag, _ in page.tags}
    for _, attributes in page.tags:
        assert not {"src", "onerror"} & attributes.keys()
        assert attributes.get("href", "#").startswith("#")
    assert "url(" not in page.source


def test_the_timeline_shows_each_nodes_role_and_the_rollback():
    story = running().train(30).fail(0, "node_lost", "swap", ["node1"])
    page = Page({"run": story.launch(10, ["node0", "node2"]).restore(20).train(50).end()})
    assert page.paths("recomputed") == ["M30 0H40V1H30z"]
    assert page.paths("restart") == ["M40 0H50V1H40z"]
    assert page.paths("excluded") == ["M40 0H100V1H40z"]
    assert page.paths("spare") == ["M0 0H50V1H0z"]
    by_step, by_time = page.paths("undone")
    assert (by_step[:6], by_time[:6]) == ("M30.00", "M31.00")


def test_a_long_run_stays_small_and_keeps_its_one_spike():
    story = running().train(20_000)
    story.events[12_345].loss = 50.0
    for _ in range(700):
        story.fail(1, evidence=["<" * 5000] * 2).launch(1).restore(story.step - 1).train(2)
    page = Page({"run": story})
    assert len(page.source.encode()) < 5e6
    assert "700 incidents" in page.text
    heights = [float(point.split(",")[1][:4]) for point in page.paths("kept")[0].split()]
    assert len(heights) < 4000
    assert sum(height < 10 for height in heights) == 1


def test_a_run_with_one_step_or_none_has_a_page():
    failed = running().add(ev.Ended("failed", "no data"))
    assert "No step has been kept" in Page({"run": failed}).text
    assert len(Page({"run": running().train(1)}).paths("kept")) == 3


def test_the_timeline_shows_nodes_come_and_go():
    story = running().train(10).fail(0, "node_lost", "swap", ["node1"])
    story.launch(0, ["node0", "node2"]).restore(10).train(10).add(ev.NodeReleased("node1", ""))
    story.train(30).add(ev.SpareJobStarted("8", "late")).train(20).add(ev.NodeReleased("late", ""))
    page = Page({"run": story.train(20).end()})
    assert "late" in page.text and page.paths("excluded") == ["M20 0H30V1H20z"]
    assert page.paths("spare") == ["M60 0H80V1H60z", "M0 0H20V1H0z"]
    assert set(page.paths("absent")) == {"", "M0 0H60V1H0zM80 0H100V1H80z", "M30 0H100V1H30z"}
