"""Random modules in many styles, each written out twice: as it is, and as `slow($x)` -> `fast($x)` must leave it."""

import random
from dataclasses import dataclass

# Stands for the callee where the rule must match. A plain `slow` is a near miss, or lies outside the target.
_HOLE = "\0"
_NAMES = ["a", "b", "été", "ñ"]
_TEXTS = ["", "slow(1)", "naïve", "$x", "  ", "\xa0", "\x85", "\f", "# no"]
_BEYOND_LATIN = ["日本語", "🙂", "\u2028"]


@dataclass(frozen=True)
class Program:
    before: bytes
    after: bytes
    function: str


class _Writer:
    def __init__(self, rng):
        self.rng, self.pick = rng, rng.choice
        self.encoding = self.pick(["utf-8", "utf-8", "utf-8-sig", "latin-1"])
        self.texts = _TEXTS + _BEYOND_LATIN * (self.encoding != "latin-1")
        self.callee = "slow"

    def space(self):
        return self.pick(["", "", " ", "  ", "\t"])

    def gap(self):
        """Inside brackets."""
        return self.pick([self.space(), self.space(), "\n", f"  # {self.pick(self.texts)}\n \t"])

    def atom(self):
        text = self.pick(self.texts)
        strings = [f"'{text}'", f'"""{text}\n  {text}"""', f"f'{{a!r}}{text}'", f"r'{text}' \"{text}\""]
        return self.pick([*_NAMES, "0x1F", "1_0.", "...", *strings])

    def expression(self, depth=2):
        def inner():
            return self.expression(depth - 1)

        forms = [
            lambda: f"{self.callee}({self.pick([*_NAMES, 'a[ 0 ]', repr('é'), 'a.b(1,2)'])})",
            lambda: self.pick(["slow(a, b)", "slow()", "a.slow(b)", "slow(*a)", "slow(x=a)", "slow"]),
            self.atom,
            lambda: f"({self.gap()}{inner()}{self.gap()})",
            lambda: f"b({self.gap()}{inner()},{self.gap()}k{self.space()}={inner()}{self.gap()})",
            lambda: f"[{inner()} for ñ in ({inner()}){self.gap()}]",
            lambda: f"{{{inner()}{self.space()}:{self.gap()}{inner()},}}",
            lambda: inner() + self.pick(["+", " * ", " and ", " \\\n  - ", " is  not "]) + inner(),
            lambda: f"(lambda{self.space()}: {inner()})",
            lambda: f"({inner()}).real[{inner()}{self.space()}:]",
        ]
        return self.pick(forms if depth else forms[:3])()

    def simple(self):
        opening = self.pick(["", "a = ", "été+=", "return ", "assert ", "b: int = ", "a, b = b, "])
        return opening + self.expression()

    def line(self):
        code = f"{self.space()};{self.space()}".join(self.simple() for _ in range(self.pick([1, 1, 1, 2])))
        return code + self.pick(["", "", ";", " ", f"  # {self.pick(self.texts)}"]) + "\n"

    def block(self, outer, depth, last=""):
        """What follows a colon."""
        if not last and self.rng.random() < 0.15:
            return f":{self.space()}{self.line()}"
        indent, text = outer + self.pick(["    ", "  ", "\t"]), f"{self.space()}:{self.space()}\n"
        for _ in range(self.rng.randint(1, 3)):
            text += self.pick(["", "", "", "\n", " \t\n", "\f\n", "# slow(a)\n", f"{indent}  # é\n"])
            statement = self.statement(indent, depth)
            text += "\f" * (_HOLE not in statement and self.rng.random() < 0.1) + indent + statement
        return text + (indent + last if last else "")

    def statement(self, indent, depth):
        if not depth or self.rng.random() < 0.6:
            return self.line()
        test = self.expression(1)
        clauses = [(f"if {test}", "elif a", "else"), (f"for a in {test}",), (f"with ({test}) as b",), ("def inner(c)",)]
        clauses += [("try", "except Exception", "finally"), (f"while {test}", "else")]
        return indent.join(clause + self.block(indent, depth - 1) for clause in self.pick(clauses))

    def function(self, name, indent):
        self.callee = _HOLE if name == "f" else "slow"
        header = self.pick(["", f"@slow(1)\n{indent}"]) + self.pick(["def", "async def"])
        body = self.block(indent, 2 if name == "f" else 0, last=f"return {self.callee}(a)\n")
        return f"{indent}{header} {name}(a, b=slow(2),{self.gap()}été=0, ñ=0){body}"


def program(seed):
    rng = random.Random(seed)
    writer = _Writer(rng)
    indent = rng.choice(["", "    ", "\t"])
    text = "# coding: latin-1\n" * (writer.encoding == "latin-1") + rng.choice(["", '"""é"""\n', "import os; 1\n"])
    text += "slow = fast = print\n" + "class C:\n" * bool(indent)
    text += "".join(writer.function(name, indent) for name in rng.sample("efg", 3))
    text = text.removesuffix(rng.choice(["", "\n"])).replace("\n", rng.choice(["\n", "\r\n", "\r\n", "\r"]))
    before, after = (text.replace(_HOLE, callee).encode(writer.encoding) for callee in ("slow", "fast"))
    return Program(before, after, "C.f" if indent else "f")
