"""The size and depth beyond which source runs as stock.

libcst's parser is native and recursive, so source that is deep enough would end the process, not raise.
"""

import ast
import io
import tokenize

from patchkit.patcher.rule_reasons import Mismatch, RuleWhy

MOST_BYTES = 1_000_000
DEEPEST = 60
MOST_COMPARISONS = 200_000  # of a pattern with a node, for one rule in one function


def check_depth(tree: ast.AST) -> None:
    """Counts as libcst nests: a level for each `and` and `or`, each `for` of a comprehension, each imported dot."""
    queue = [(tree, 0, 1)]
    while queue:
        node, depth, line = queue.pop()
        line = getattr(node, "lineno", line)
        if isinstance(node, ast.BoolOp):
            depth += len(node.values) - 2
        elif isinstance(node, ast.alias | ast.ImportFrom):
            depth += ((node.name if isinstance(node, ast.alias) else node.module) or "").count(".")
        depth += len(getattr(node, "generators", ()))
        if depth > DEEPEST:
            raise Mismatch(RuleWhy.SOURCE_TOO_DEEP(line=line, limit=DEEPEST, things="levels of nesting"))
        queue += ((child, depth + 1, line) for child in ast.iter_child_nodes(node))


def check_strings(text: str, line_offset: int) -> None:
    """Adjacent literals are one node to `ast`, and a level each to libcst."""
    runs = [0]  # from Python 3.12 an f-string is many tokens, among which is a run of its own
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        kind = tokenize.tok_name[token.type]
        if kind.endswith("STRING_START"):
            runs.append(0)
        elif kind.endswith("STRING_END"):
            runs.pop()
        if kind == "STRING" or kind.endswith("STRING_END"):
            runs[-1] += 1
        elif kind not in ("NL", "COMMENT"):
            runs[-1] = 0
        if runs[-1] > DEEPEST:
            line = token.start[0] + line_offset
            raise Mismatch(RuleWhy.SOURCE_TOO_DEEP(line=line, limit=DEEPEST, things="adjacent string literals"))
