"""Rewrites modules as they are imported. Knows neither TRL nor torch.

    registry   rules and replacements, by name
    steps      a rule's patch, parsed           patterns   one pattern against one syntax node
    matching   a patch against a function       editing    the edits, made with libcst
    limits     what is too large or too deep    checking   that the edits changed nothing else
    inlining   helpers, put in place to match    cases      a rule's own examples, run
    rewrite    source in, source and outcomes out: what `diff`, `check` and the import hook share
    building   a rewrite, compiled             sweeping   rules for many files at once
    cache      where rewrites are kept          entries    one of them on disk
    pruning    removes old ones                 sources    installed source, found without importing it
    hook       patches a module on import       graft      patches one that is already loaded
    watch      notices one that got past it     showing    its source, for tracebacks and `inspect`
    session    the state of this process        report     what applied and what ran

With a warm cache, nothing imports `editing`, and so nothing imports libcst.
"""
