import re
import sys

from tests.helpers import ROOT, execute


def test_the_config_reference_is_current():
    assert (ROOT / "docs" / "config.md").read_text() == execute(
        sys.executable, "scripts/config_reference.py"
    ).stdout


def test_links_between_pages_lead_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [
        page.parent / link
        for page in pages
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    ]
    assert links
    assert [link for link in links if not link.exists()] == []
