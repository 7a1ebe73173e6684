"""Rewrites modules as they are imported. Knows neither TRL nor torch.

    registry   rules and replacements, by name     cases         a rule's own examples, run
    steps      a rule's patch, parsed              patterns      one pattern against one syntax node
    matcher    a patch against a function          editor        the edits, made with libcst
    sweeps     rules for many files at once        inliner       helpers, put in place to match
    builder    a module's new source, checked      rewrite       source in, source and verdicts out
    cache      where rewrites are kept             entries       one of them on disk
    eviction   removes old ones                    sources       installed source, found without importing it
    hook       patches a module on import          graft         patches one that is already loaded
    watch      notices one that got past it        source_lines  its source, for tracebacks and `inspect`
    session    the state of this process           report        what applied, ran and was swapped
    limits     what is too large or too deep       definitions   a live function's source
    reasons    a code, its message and its remedy  rule_reasons  those of the rules
    wording    a lost saving, as one message

With a warm cache, nothing imports `editor`, and so nothing imports libcst.
"""
