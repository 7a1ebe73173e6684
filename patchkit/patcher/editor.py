"""Make edits with libcst, and leave every other line as it was.

Only the edited function is parsed: a whole trainer module, with positions, takes libcst well over a second.

libcst does not print all that it reads, such as the space in `except Error :`, and its positions are those of what it
prints. So places are counted in characters other than white space, and lines with no edit are taken from the original.
"""

import ast
import difflib
import io
import re
from tokenize import TokenError

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider

from patchkit.patcher import limits
from patchkit.patcher.matcher import Edit, Function, Position
from patchkit.patcher.rule_reasons import Mismatch, RuleWhy
from patchkit.patcher.sources import newline_of

_Line = cst.SimpleStatementLine
_PAGE_BREAK = re.compile(r"^[ \t\f]*\f")  # Python starts the indent after it, and libcst before


class _Editor(cst.CSTTransformer):
    METADATA_DEPENDENCIES = (PositionProvider,)

    def __init__(self, edits: list[Edit], original: list[str], printed: list[str], line_offset: int) -> None:
        super().__init__()
        self._printed = printed

        def place(position: Position) -> Position:
            return _place(original, position[0] - line_offset, position[1])

        self.pending = [(edit, place(edit.start), place(edit.end)) for edit in edits]
        self._found: dict[cst.CSTNode, Edit] = {}

    def on_visit(self, node: cst.CSTNode) -> bool:
        whole_line = isinstance(node, _Line) and len(node.body) == 1
        is_statement = whole_line or isinstance(node, cst.BaseSmallStatement)
        if self.pending and (is_statement or isinstance(node, cst.BaseExpression)):
            span = self.get_metadata(PositionProvider, node.body[0] if isinstance(node, _Line) else node)
            start, end = (_place(self._printed, point.line, point.column) for point in (span.start, span.end))
            # Not equality: `ast` counts the brackets of a tuple as part of it, and libcst does not.
            for index, (edit, first, last) in enumerate(self.pending):
                if edit.is_statement == is_statement and first <= start and end <= last:
                    del self.pending[index]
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
            raise Mismatch(RuleWhy.RULE_BAD_PLACE(line=edit.start[0], detail="a block would share its line"))
        return cst.FlattenSentinel(small for line in lines for small in line.body)


def edit_function(function: Function, lines: list[str], edits: list[Edit]) -> str:
    """The text of `function`, from its `def` line to its last, with `edits` made."""
    is_indented = lines[function.lineno - 1][: function.col_offset].rpartition("\f")[2]
    opener = ["if True:\n"] if is_indented else []  # lets a method keep its indentation
    original, offset = opener + lines[function.lineno - 1 : function.end_lineno], function.lineno - 1 - len(opener)
    text = _plain_text(function, original, offset)
    try:
        limits.check_strings(text, offset)
        module = cst.parse_module(text)
        printed = list(io.StringIO(module.code))
        if list(map(_ink, printed)) != list(map(_ink, original)):
            raise Mismatch(RuleWhy.SOURCE_LIBCST(line=function.lineno, detail="it does not reproduce the source"))
        editor = _Editor(edits, original, printed, offset)
        edited = list(io.StringIO(MetadataWrapper(module, unsafe_skip_copy=True).visit(editor).code))
    except (cst.ParserSyntaxError, cst.CSTValidationError, cst.CSTLogicError, SyntaxError, TokenError) as error:
        detail = " ".join(getattr(error, "message", str(error)).split())
        raise Mismatch(RuleWhy.SOURCE_LIBCST(line=function.lineno, detail=detail)) from None
    if editor.pending:
        detail = f"it cannot find the code to edit at line {editor.pending[0][0].start[0]}"
        raise Mismatch(RuleWhy.SOURCE_LIBCST(line=function.lineno, detail=detail))
    return "".join(_restored(original, printed, edited, newline_of(lines))[len(opener) :])


def _plain_text(function: Function, lines: list[str], line_offset: int) -> str:
    """With LF endings, and no form feed in an indent."""
    strings = (node for node in ast.walk(function) if isinstance(node, ast.Constant | ast.JoinedStr))
    quoted = {number for node in strings for number in range(node.lineno + 1, (node.end_lineno or 0) + 1)}
    numbered = enumerate((line.rstrip("\r\n") + "\n" for line in lines), line_offset + 1)
    return "".join(line if number in quoted else _PAGE_BREAK.sub("", line) for number, line in numbered)


def _ink(text: str) -> str:
    return "".join(text.split())


def _place(lines: list[str], line: int, column: int) -> Position:
    return line, len(_ink(lines[line - 1][:column]))


def _restored(original: list[str], printed: list[str], edited: list[str], newline: str) -> list[str]:
    """`edited`, with each line that the edits left alone exactly as it was."""
    if original == printed and newline == "\n":
        return edited
    result = [line[:-1] + newline for line in edited]
    for old, new, size in difflib.SequenceMatcher(None, printed, edited, autojunk=False).get_matching_blocks():
        result[new : new + size] = original[old : old + size]
    if not original[-1].endswith(("\r", "\n")):  # the file's last line
        result = [line if line.endswith(("\r", "\n")) else line + newline for line in result]
        result[-1] = result[-1].rstrip("\r\n")
    return result
