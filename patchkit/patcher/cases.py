"""Run the cases that a rule carries."""

import ast
import textwrap
from dataclasses import replace

from patchkit.patcher.registry import Resolved, Sweep, VariantRule
from patchkit.patcher.rewrite import rewrite
from patchkit.patcher.sources import SourceFile


def check_cases(resolved: Resolved) -> None:
    rule = resolved.rule
    if isinstance(rule, VariantRule):  # a case is only the function
        rule = replace(rule, signs=())
    definitions = (ast.FunctionDef, ast.ClassDef) if isinstance(rule, Sweep) else (ast.FunctionDef,)
    for kind, cases in ("matches", rule.matches), ("near_misses", rule.near_misses):
        for index, case in enumerate(cases):
            text = textwrap.dedent(case)
            functions = [node.name for node in ast.parse(text).body if isinstance(node, definitions)]
            if not functions:
                raise ValueError(f"rule {rule.name!r}: {kind}[{index}] must define a function")
            alone = replace(resolved, rule=replace(rule, function=functions[-1], helper_of=()))
            result = rewrite([alone], {rule.module: SourceFile("case.py", text.encode())})
            ((_, status, _, reason, _),) = result[rule.module].verdicts
            if (status == "applied") != (kind == "matches"):
                raise AssertionError(f"rule {rule.name!r}: {kind}[{index}] was {status}. {reason}\n{text}")
