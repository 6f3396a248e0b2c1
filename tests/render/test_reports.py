import json
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from tests.project import says

HOSTILE = "<script>x</script>|[bold]`*_[a](b)&amp;\\"


@pytest.fixture
def grown(project):
    source = f"""
        def test_calm(flops): flops({{"a": 5}})

        @pytest.mark.parametrize("x", [1], ids=["<img src=x>|`"])
        def test_grown(flops, x):
            flops({{"big": 10**20 + 1, {HOSTILE!r}: %d, "{"long." * 20}name\\x1b[2J": 1}})
    """
    return project.write(source % 10**19).record().write(source % (3 * 10**19))


def test_term(grown):
    result = grown.run("--flops-report=term")
    section = result.stdout.str().partition("= flops =")[2].partition("= short")[0]
    says(
        result, "test_a.py::test_calm module calls params forward backward share", "a 0 5 10 100.0%"
    )
    assert "[bold]" in section
    assert "\x1b" not in result.stdout.str()
    # Only a name that is itself too long passes the terminal's width, and it stays whole.
    assert [line for line in section.splitlines() if len(line) > 80 and " " in line] == []
    assert "long." * 20 + "name\\x1b[2J" in section.splitlines()


def test_json(grown):
    grown.run("--flops-report=json:out/flops.json", "--flops-report=json")
    calm, failed = json.loads((grown.path / "out/flops.json").read_text())["measurements"]
    assert (calm["test"], calm["outcome"], calm["status"]) == (
        "test_a.py::test_calm",
        "passed",
        "same",
    )
    assert (failed["outcome"], failed["count"]["modules"]["big"]["forward"]) == (
        "failed",
        10**20 + 1,
    )
    assert failed["baseline"]["modules"][HOSTILE]["forward"] == 10**19
    assert failed["findings"][0]["text"].startswith("forward grew")
    assert (grown.path / "flops-report.json").exists()


def test_junit(grown):
    grown.run("--junitxml=junit.xml")
    calm, failed = (
        {item.get("name"): item.get("value") for item in case.iter("property")}
        for case in ElementTree.parse(grown.path / "junit.xml").iter("testcase")
    )
    assert (calm["flops.model.forward"], calm["flops.model.matmul.backward"]) == ("5", "10")
    assert failed["flops.model.forward"] == str(13 * 10**19 + 2)


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data.strip())


@pytest.mark.parametrize("kind", ["markdown", "html"])
def test_names_stay_text_and_changes_come_first(grown, kind):
    grown.run(f"--flops-report={kind}:report")
    text = (grown.path / "report").read_text()
    page = Parsed(MarkdownIt().enable("table").render(text) if kind == "markdown" else text)
    assert page.tags & {"script", "img", "em", "a", "iframe"} == set()
    assert HOSTILE in page.texts
    assert page.texts.index("test_a.py::test_grown[<img src=x>|`]") < page.texts.index(
        "test_a.py::test_calm"
    )


def test_a_report_that_cannot_be_written_fails_the_run(project):
    result = project.measure("{}").record().run("--flops-report=json:test_a.py/report.json")
    says(result, "The json report could not be written")
    assert result.ret == 1
