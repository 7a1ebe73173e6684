"""The search for secrets gives stock's result, sooner."""

import json
import random
import re

import pytest

from patchkit.replacements.trainer_loop import _any_opening, substitute
from tests.support import python

PIECES = "hf_ api_org_ sk- ghp_ ghx_ github_pat_ AKIA ASIA AIza xoxb- - _ é \n".split(" ")  # noqa: SIM905
PIECES += [" ", "a1" * 20, "A1" * 8, "-----BEGIN RSA PRIVATE KEY-----", "-----END RSA PRIVATE KEY-----", "hunter2-22"]
PATTERNS = [r"\bab|\b(?:b[ac]|ca)+", r"^a\Bb$", r"(?i)ab|c[ab]", r"(?i:a)b|cc", r"(a|bc)\1", r"a?b|c", r"a|"]
PATTERNS += [r"(?<!a)b", r"[^a]b|\]c", r"[\^a]b", r"a(?:|b)c"]


def texts(pieces, count):
    generator = random.Random(0)
    return ["".join(generator.choices(pieces, k=generator.randrange(6))) for _ in range(count)]


@pytest.mark.parametrize("source", PATTERNS)
def test_any_pattern_gives_its_own_result(source):
    for pattern in re.compile(source), re.compile(source, re.IGNORECASE | re.MULTILINE | re.VERBOSE):
        samples = texts("abcAB ]^\n", 2000)
        expected = [pattern.sub("#", text) for text in samples]
        assert [substitute(pattern, "#", text) for text in samples] == expected != samples


def test_prose_is_not_searched():
    from trl.trainer.utils import _SECRET_PATTERN

    assert not _any_opening(_SECRET_PATTERN).search("A high api sketch --- right through github's half_way.")


def test_trls_function_gives_stocks_result_and_leaves_the_environment_alone(tmp_path):
    rows = [[{"content": text, "turn": 1}] for text in texts(PIECES, 4000)]
    (tmp_path / "rows").write_text(json.dumps(rows))
    code = """
        import json, sys, patchkit
        patchkit.patch_all(only="layers")
        from trl.trainer.utils import redact_secrets

        events = []
        sys.addaudithook(lambda event, _: events.append(event))
        result = redact_secrets(json.load(open("rows")))
        assert not {"os.putenv", "os.unsetenv"} & set(events)
        print(json.dumps([result, "patchkit.replacements.trainer_loop" in sys.modules]))
    """
    (stock, ran_in_stock), (patched, ran) = (
        json.loads(python(code, cwd=tmp_path, PATCHKIT_DISABLE=off, MY_PASSWORD="hunter2-22").stdout) for off in (1, 0)
    )
    assert ran and not ran_in_stock
    assert patched == stock != rows
