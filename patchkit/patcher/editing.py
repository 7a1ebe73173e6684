"""Make edits with libcst, which leaves every other character as it was.

Only the edited function is parsed: a whole trainer module, with positions, takes libcst well over a second.
"""

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider

from patchkit.patcher.errors import Mismatch
from patchkit.patcher.matching import Edit, Function
from patchkit.patcher.sources import newline_of

_Line = cst.SimpleStatementLine


class _Editor(cst.CSTTransformer):
    METADATA_DEPENDENCIES = (PositionProvider,)

    def __init__(self, edits: list[Edit], line_offset: int) -> None:
        super().__init__()
        self.pending, self._line_offset = list(edits), line_offset
        self._found: dict[cst.CSTNode, Edit] = {}

    def on_visit(self, node: cst.CSTNode) -> bool:
        whole_line = isinstance(node, _Line) and len(node.body) == 1
        is_statement = whole_line or isinstance(node, cst.BaseSmallStatement)
        if is_statement or isinstance(node, cst.BaseExpression):
            span = self.get_metadata(PositionProvider, node.body[0] if isinstance(node, _Line) else node)
            start, end = ((point.line + self._line_offset, point.column) for point in (span.start, span.end))
            # Not equality: `ast` counts the brackets of a tuple as part of it, and libcst does not.
            for edit in self.pending:
                if edit.is_statement == is_statement and edit.start <= start and end <= edit.end:
                    self.pending.remove(edit)
                    self._found[node] = edit
                    return False
        return True

    def on_leave(  # type: ignore[override]
        self, original_node: cst.CSTNode, updated_node: cst.CSTNode
    ) -> cst.CSTNode | cst.FlattenSentinel[cst.CSTNode] | cst.RemovalSentinel:
        edit = self._found.get(original_node)
        if edit is None:
            return updated_node
        if isinstance(original_node, cst.BaseExpression):
            new = cst.parse_expression(edit.new)
            return new if new.lpar else new.with_changes(lpar=original_node.lpar, rpar=original_node.rpar)
        statements = list(cst.parse_module(edit.new + "\n").body)
        if not statements:
            return cst.RemoveFromParent()
        if isinstance(original_node, _Line) and edit.keeps_old:
            return cst.FlattenSentinel([*statements, original_node])
        if isinstance(original_node, _Line):
            statements[0] = statements[0].with_changes(leading_lines=original_node.leading_lines)
            if isinstance(statements[0], _Line):
                statements[0] = statements[0].with_changes(trailing_whitespace=original_node.trailing_whitespace)
            return cst.FlattenSentinel(statements)
        lines = [statement for statement in statements if isinstance(statement, _Line)]
        if len(lines) < len(statements):
            raise Mismatch(f"line {edit.start[0]} holds other code too, so a block cannot replace part of it")
        return cst.FlattenSentinel(small for line in lines for small in line.body)


def edit_function(function: Function, lines: list[str], edits: list[Edit]) -> str:
    """The text of `function`, from its `def` line to its last, with `edits` made."""
    text = "".join(lines[function.lineno - 1 : function.end_lineno])
    opener = f"if True:{newline_of(lines)}" if function.col_offset else ""  # lets a method keep its indentation
    editor = _Editor(edits, line_offset=function.lineno - 1 - bool(opener))
    try:
        edited = MetadataWrapper(cst.parse_module(opener + text), unsafe_skip_copy=True).visit(editor)
    except (cst.ParserSyntaxError, cst.CSTValidationError) as error:
        raise Mismatch(f"libcst cannot rewrite the function at line {function.lineno}: {error}") from None
    if editor.pending:
        raise Mismatch(f"libcst cannot find the code to edit at line {editor.pending[0].start[0]}")
    return edited.code.removeprefix(opener)
