import re
import tomllib
from collections import Counter

from tests.helpers import BIN, ROOT, execute

SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]


def test_imports_go_one_way():
    assert ", 0 broken" in execute(BIN / "lint-imports", "--no-cache").stdout


def test_the_tours_diagram_shows_every_room_in_the_order_that_is_enforced():
    diagram = re.search(r"```\n(launch.*?)```", (ROOT / "docs/tour.md").read_text(), re.S)[1]
    lines = [(line[:12].strip(), line[12:]) for line in diagram.splitlines()]
    packages, _, *rooms = SETTINGS["contracts"]
    assert [name for name, _ in lines if name] == packages["layers"]
    for contract in rooms:
        (package,), layers = contract["containers"], contract["layers"]
        start = lines.index((package, layers[0]))
        assert [shown for _, shown in lines[start : start + len(layers)]] == layers
        folders = {path.parent.name for path in ROOT.glob(f"{package}/*/__init__.py")}
        assert folders == set(" | ".join(layers).split(" | "))


def test_no_folder_holds_more_than_ten_source_files():
    files = (file for name in SETTINGS["root_packages"] for file in (ROOT / name).rglob("*.py"))
    assert max(Counter(file.parent for file in files if file.stem != "__init__").values()) <= 10
