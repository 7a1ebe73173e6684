"""Why a rule did not apply."""

from patchkit.patcher.reasons import NOT_NEEDED, Expected, Reason, Reasons

_RELEASE = (
    "Upgrade patchkit, or install a release that `patchkit check --versions` passes. If the rule is yours, mend it."
)
_MEND = "If the rule is yours, mend its patch. Otherwise report this to patchkit's maintainers."
_REINSTALL = "Reinstall the package, if its files have been edited."
_AGAIN = "Call patch_all() again, after the import."


class RuleWhy(Reasons):
    RULE_WHEN_UNMET = Expected("the function has no `{pattern}`"), NOT_NEEDED
    RULE_UNLESS_MET = Expected("the function has `{pattern}`"), NOT_NEEDED
    RULE_OTHER_VARIANT = Expected("{detail}"), NOT_NEEDED  # from the sign that does not hold
    RULE_NO_FORM = Expected("no function has one of the forms that it accelerates"), NOT_NEEDED
    # These three are not needed if the rule allows for them, and are otherwise declined.
    MODULE_ABSENT = "there is no such module", _RELEASE
    RULE_NO_FUNCTION = "there is no single function `{function}`", _RELEASE
    MODULE_CHANGED = (
        "`{function}` is already loaded and differs from the file; something else has changed it",
        "Do without the other library or patch that changes it.",
    )

    RULE_MISMATCH = "expected {detail}", _RELEASE
    RULE_AMBIGUOUS = "expected one match, but found {count}, which differ at lines {lines}", _RELEASE
    RULE_LINKED = "it only applies together with {rules}", "See the reason for those."
    RULE_OVERLAP = "two edits overlap at line {line}", _MEND
    RULE_BAD_PLACE = "the code at line {line} cannot be replaced: {detail}", _MEND
    RULE_INVALID = "the rewritten code does not compile: {detail}", _MEND
    RULE_NAME_CLASH = "{scope} already defines `{name}`, which the rule would add", _MEND
    RULE_UNDEFINED = "{scope} would read `{name}` without assigning it", _MEND
    RULE_CLOSURE = "the rule would change the closure of `{function}`, as adding or removing `super()` does", _MEND
    RULE_TOO_COSTLY = "matching the function at line {line} takes more than {limit:,} comparisons", _MEND
    RULE_RECURSION = (
        "rewriting it reached Python's recursion limit",
        "Import the module at the top of the script, or raise sys.setrecursionlimit.",
    )

    SOURCE_UNPARSABLE = "the file cannot be parsed: {detail}", _REINSTALL
    SOURCE_ENCODING = (
        "the file would not keep its bytes, or the new code, if it were written again as {encoding}",
        "Save it as UTF-8.",
    )
    SOURCE_TOO_LARGE = "the file has {size:,} bytes, and the limit is {limit:,}", _REINSTALL
    SOURCE_TOO_DEEP = "line {line} has more than {limit} {things}", _REINSTALL
    SOURCE_LIBCST = "libcst cannot rewrite the function at line {line}: {detail}", "Run `pip install -U libcst`."

    MODULE_PAST_HOOK = "another import hook came first, or the rule was added after the import", _AGAIN
    MODULE_LOADER = (
        "it is loaded by {loader}, not from a plain source file",
        "Install the package as plain files, and keep other import hooks off it.",
    )
    MODULE_MISPLACED = "it is loaded from {path}, a path that does not spell its name", "Install the package with pip."
    MODULE_IMPORTING = "it was still being imported", _AGAIN


class Mismatch(Exception):
    """The source, or the live module, is not what a rule expects, so the rule is declined."""

    def __init__(self, reason: Reason) -> None:
        self.reason = reason
