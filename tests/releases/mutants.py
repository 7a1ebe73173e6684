"""Ways to alter a copy of TRL's source."""

import ast
import symtable

from patchkit import RL_REPLACEMENTS
from patchkit.patcher.matcher import find_function
from patchkit.patcher.registry import resolve
from patchkit.patcher.rewrite import linked_rules, rewrite
from patchkit.patcher.sources import SourceFile, SourceTree
from tests.support import trl_release

RULES = [rule for rule in RL_REPLACEMENTS.rules if rule.module.startswith("trl.")]


def sources(release):
    """By module, the text of each that has a function for some rule."""
    tree = SourceTree(trl_release(release))
    texts = {rule.module: file.content.decode() for rule in RULES if (file := tree.read(rule.module))}
    return {module: text for module, text in texts.items() if targets(module, ast.parse(text))}


def targets(module, tree):
    names = dict.fromkeys(name for rule in RULES if rule.module == module for name in rule.functions)
    return [function for name in names if (function := find_function(tree, name))]


def decide(texts, rules=RULES):
    """The rewrite of each module in `texts`. A helper that is not there counts as missing."""
    results = {}
    for module in texts:
        if module not in results:
            linked = linked_rules([rule for rule in rules if rule.module in texts], module)
            files = {rule.module: SourceFile(rule.module, texts[rule.module].encode()) for rule in linked}
            results |= rewrite([resolve(RL_REPLACEMENTS, rule) for rule in linked], files)
    return results


def blocks(function):
    for node in ast.walk(function):
        for field in "body", "orelse":
            if isinstance(block := getattr(node, field, None), list) and block:
                yield block


def _own_names(function):
    """Its variables, but for any that is a parameter, an import or a function, or that a nested scope shares."""
    (scope,) = symtable.symtable(ast.unparse(function), "", "exec").get_children()[-1:]
    symbols, pending = [], [scope]
    while pending:
        symbols += pending[0].get_symbols()
        pending += pending.pop(0).get_children()
    fixed = {s.get_name() for s in symbols if s.is_parameter() or s.is_imported() or s.is_namespace() or s.is_global()}
    if any(isinstance(node, ast.FunctionDef) for node in ast.walk(function) if node is not function):
        fixed |= {symbol.get_name() for symbol in symbols if symbol.is_free()}
    fixed |= {node.name for node in ast.walk(function) if isinstance(node, ast.ExceptHandler)}
    return {symbol.get_name() for symbol in symbols if symbol.is_assigned()} - fixed - {"_"}


def disguised(module, text):
    """The same code: reformatted, with new comments, other names, and an idle statement before each of its own."""
    tree = ast.parse(text)
    for function in targets(module, tree):
        names = _own_names(function)
        for node in ast.walk(function):
            if isinstance(node, ast.Name) and node.id in names:
                node.id += "_renamed"
        for block in list(blocks(function)):
            block[:] = [line for statement in block for line in (ast.parse("idle = len('idle')").body[0], statement)]
    return ast.unparse(tree).replace("len('idle')\n", "len('idle')  # logits = model(**inputs).logits\n")
