"""The trainers that can be named, and where the installed TRL keeps them."""

import importlib
import importlib.util
import re
from pathlib import Path
from typing import Any, NamedTuple

from patchkit.cli.explanation.job import InputError
from patchkit.replacements.coverage import SUBJECTS

# A config's trainer is the first that has all its fields.
COVERED = tuple(sorted(SUBJECTS.keys() - {"helpers", "models"}, key=["SFT", *SUBJECTS].index))


class Trainer(NamedTuple):
    name: str  # without "Trainer", but for transformers' own
    package: str  # which exports it and its config
    kind: str | None  # the covered trainer that it is or extends
    file: Path | None = None  # of an experimental one's config, which cannot be imported without the trainer

    def load(self) -> type[Any]:
        return getattr(importlib.import_module(self.package), self.class_name)

    @property
    def class_name(self) -> str:
        return self.name.removesuffix("Trainer") + "Trainer"

    def config_class(self) -> type[Any]:
        name = "TrainingArguments" if self.name == "Trainer" else f"{self.name}Config"
        return getattr(importlib.import_module(self.package), name)


def installed() -> dict[str, Trainer]:
    """Read from TRL's source, since importing a trainer may need vLLM. A stable one hides its experimental alias."""
    spec: Any = importlib.util.find_spec("trl")
    root, found = Path(spec.origin).parent, {"Trainer": Trainer("Trainer", "transformers", "Trainer")}
    for file in *sorted(root.glob("trainer/*_trainer.py")), *sorted(root.glob("experimental/*/*_trainer.py")):
        package = "trl" if file.parent.name == "trainer" else f"trl.experimental.{file.parent.name}"
        for name, base in re.findall(r"^class ([A-Z]\w*)Trainer\((\w*?)(?:Trainer)?\)", file.read_text("utf-8"), re.M):
            kind = next((each for each in (name, base) if each in COVERED), None)
            if name != "Base":
                config = file.with_name(file.name.replace("_trainer", "_config"))
                found.setdefault(name, Trainer(name, package, kind, None if package == "trl" else config))
    return found


def plain(name: str) -> str:
    return re.sub(r"[-_ ]", "", name).lower().removesuffix("trainer")


def named(name: str) -> Trainer:
    trainers = installed()
    if found := next((each for each in trainers.values() if name and plain(each.name) == plain(name)), None):
        return found
    raise InputError(f"Unknown trainer {name!r}. Choose from {', '.join(filter(trainers.__contains__, COVERED))}.")
