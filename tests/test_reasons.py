"""The tables of reasons, against their uses and their page."""

import ast
import re
import string

from tools import reason_codes

from .support import ROOT

MEMBERS = {
    (table.__name__, name): why for table in reason_codes.TABLES.values() for name, why in table.__members__.items()
}


def test_each_code_and_each_message_is_there_once():
    assert len({why.code for why in MEMBERS.values()}) == len({why.message for why in MEMBERS.values()}) == len(MEMBERS)


def test_the_page_lists_each_code_with_its_remedy():
    rows = re.findall(
        r"^\| `([a-z0-9-]+)` \|.*\| (.*) \|$", reason_codes.PAGE.read_text(encoding="utf-8"), re.MULTILINE
    )
    assert rows == [(why.code, why.remedy) for why in MEMBERS.values()]
    assert all(re.fullmatch(r"[A-Z][^{]+\.", remedy) for _, remedy in rows)


def test_the_page_has_every_table():
    sources = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "patchkit").rglob("*.py"))
    assert set(re.findall(r"class (\w+)\(Reasons\)", sources)) == {table for table, _ in MEMBERS}


def test_the_page_is_current():
    assert reason_codes.PAGE.read_text(encoding="utf-8") == reason_codes.page()


def test_each_reason_is_used_and_gets_the_fields_of_its_message():
    def member(node):
        return MEMBERS.get((getattr(node.value, "id", ""), node.attr)) if isinstance(node, ast.Attribute) else None

    nodes = [node for path in (ROOT / "patchkit").rglob("*.py") for node in ast.walk(ast.parse(path.read_bytes()))]
    assert set(MEMBERS.values()) == set(filter(None, map(member, nodes)))
    for call in (node for node in nodes if isinstance(node, ast.Call) and member(node.func)):
        fields = {field for _, field, *_ in string.Formatter().parse(member(call.func).message) if field}
        assert {keyword.arg for keyword in call.keywords} == fields, ast.unparse(call)
