"""A parameter that a later TRL might add to a function that the rules change."""

import ast

from tests.releases import mutants
from tests.support import RELEASES

MODULES = "trl.trainer.dpo_trainer", "trl.trainer.utils"


def test_a_new_parameter_and_its_use_are_carried_through():
    texts, counts = {}, {}
    for module, text in mutants.sources(RELEASES[0]).items():
        if module in MODULES:
            functions = mutants.targets(module, tree := ast.parse(text))
            for function in functions:
                function.args.kwonlyargs.append(ast.arg("on_entry"))
                function.args.kw_defaults.append(ast.Name("print"))
                function.body.insert(0, ast.parse("on_entry()").body[0])
            texts[module], counts[module] = ast.unparse(tree), len(functions)
    results = mutants.decide(texts)
    for module in MODULES:
        assert "declined" not in {verdict.status for verdict in results[module].verdicts}
        content = results[module].built.content
        assert content.count(b"on_entry=print") == content.count(b"on_entry()") == counts[module]
