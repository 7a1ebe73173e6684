"""The tables of reasons, against their uses and their page."""

import ast
import string

from tools import reason_codes

from .support import ROOT

MEMBERS = {
    (table.__name__, name): why for table in reason_codes.TABLES.values() for name, why in table.__members__.items()
}


def test_each_code_and_each_message_is_there_once():
    assert len({why.code for why in MEMBERS.values()}) == len({why.value for why in MEMBERS.values()}) == len(MEMBERS)


def test_the_page_is_current():
    assert reason_codes.PAGE.read_text(encoding="utf-8") == reason_codes.page()


def test_each_reason_is_used_and_gets_the_fields_of_its_message():
    def member(node):
        return MEMBERS.get((getattr(node.value, "id", ""), node.attr)) if isinstance(node, ast.Attribute) else None

    nodes = [node for path in (ROOT / "patchkit").rglob("*.py") for node in ast.walk(ast.parse(path.read_bytes()))]
    assert set(MEMBERS.values()) == set(filter(None, map(member, nodes)))
    for call in (node for node in nodes if isinstance(node, ast.Call) and member(node.func)):
        fields = {field for _, field, *_ in string.Formatter().parse(member(call.func).value) if field}
        assert {keyword.arg for keyword in call.keywords} == fields, ast.unparse(call)
