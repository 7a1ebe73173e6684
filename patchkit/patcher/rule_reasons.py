"""Why a rule did not apply."""

from patchkit.patcher.reasons import Expected, Reason, Reasons


class RuleWhy(Reasons):
    RULE_WHEN_UNMET = Expected("the function has no `{pattern}`")
    RULE_UNLESS_MET = Expected("the function has `{pattern}`")
    RULE_OTHER_VARIANT = Expected("{detail}")  # from the sign that does not hold
    RULE_NO_FORM = Expected("no function has one of the forms that it accelerates")
    # These three are not needed if the rule allows for them, and are otherwise declined.
    MODULE_ABSENT = "there is no such module"
    RULE_NO_FUNCTION = "there is no single function `{function}`"
    MODULE_CHANGED = "`{function}` is already loaded and differs from the file; something else has changed it"

    RULE_MISMATCH = "expected {detail}"
    RULE_AMBIGUOUS = "expected one match, but found {count}, which differ at lines {lines}"
    RULE_LINKED = "it only applies together with {rules}"
    RULE_OVERLAP = "two edits overlap at line {line}"
    RULE_BAD_PLACE = "the code at line {line} cannot be replaced: {detail}"
    RULE_INVALID = "the rewritten code does not compile: {detail}"
    RULE_NAME_CLASH = "{scope} already defines `{name}`, which the rule would add"
    RULE_UNDEFINED = "{scope} would read `{name}` without assigning it"
    RULE_CLOSURE = "the rule would change the closure of `{function}`, as adding or removing `super()` does"
    RULE_TOO_COSTLY = "matching the function at line {line} takes more than {limit:,} comparisons"
    RULE_RECURSION = "rewriting it reached Python's recursion limit"

    SOURCE_UNPARSABLE = "the file cannot be parsed: {detail}"
    SOURCE_ENCODING = "the file would not keep its bytes, or the new code, if it were written again as {encoding}"
    SOURCE_TOO_LARGE = "the file has {size:,} bytes, and the limit is {limit:,}"
    SOURCE_TOO_DEEP = "line {line} has more than {limit} {things}"
    SOURCE_LIBCST = "libcst cannot rewrite the function at line {line}: {detail}"

    MODULE_PAST_HOOK = "the module was loaded past patchkit's hook, or before this rule; call patch_all() again"
    MODULE_LOADER = "it is loaded by {loader}, not from a plain source file"
    MODULE_MISPLACED = "it is loaded from {path}, a path that does not spell its name"
    MODULE_IMPORTING = "it was still being imported; call patch_all() again"


class Mismatch(Exception):
    """The source, or the live module, is not what a rule expects, so the rule is declined."""

    def __init__(self, reason: Reason) -> None:
        self.reason = reason
