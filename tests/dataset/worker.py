"""Prepare the cases, stock or patched, and save all that a user could see of each.

    python -m tests.dataset.worker stock|patched|again FOLDER

`again` is a patched run's sequel, in a new process. Imports are late, because spawned workers import this file too.
"""

import contextlib
import copy
import gc
import logging
import pickle
import sys
import warnings
from pathlib import Path
from unittest import mock


@contextlib.contextmanager
def watching(seen):
    import datasets

    class Handler(logging.Handler):
        def emit(self, record):
            seen["warnings"].append(record.getMessage())

    class Bar(datasets.utils.tqdm):
        def __init__(self, **options):
            self.entry = [options["desc"], options["total"], 0]
            seen["bars"].append(self.entry)
            super().__init__(**options | {"disable": True})

        def update(self, count):
            self.entry[2] += count

    handler, loggers = Handler(logging.WARNING), [logging.getLogger(name) for name in ("trl", "transformers")]
    with warnings.catch_warnings(), mock.patch("datasets.arrow_dataset.hf_tqdm", Bar), contextlib.ExitStack() as stack:
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_: seen["warnings"].append(str(message))
        for logger in loggers:
            logger.addHandler(handler)
            stack.callback(logger.removeHandler, handler)
        yield


def observe(prepare):
    """What `prepare()` returns or raises, and what it says on the way."""
    import datasets

    seen = {"warnings": [], "bars": [], "rows": [], "error": None}
    with watching(seen):
        try:
            dataset = prepare()
            seen |= {"features": repr(dataset.features), "columns": dataset.column_names}
            if isinstance(dataset, datasets.Dataset):
                options = {
                    key: (value.__module__, value.__name__) for key, value in dataset.format["format_kwargs"].items()
                }
                seen |= {"format": dataset.format | {"format_kwargs": options}}  # those hold a transform, if anything
                seen |= {"schema": str(dataset.data.schema.remove_metadata())}
                seen |= {"needs_patchkit": b"patchkit" in pickle.dumps(dataset)}
                dataset = dataset.with_format("arrow")
            for row in dataset:
                seen["rows"].append(row if isinstance(row, dict) else row.to_pylist())
        except Exception as error:  # noqa: BLE001 - it is compared with stock's
            seen |= {"error": f"{type(error).__name__}: {error}", "bars": [bar[:2] for bar in seen["bars"]]}
    return seen


def prepare(case, folder, dataset=None):
    import transformers
    import trl

    from tests.trainers import tiny

    config = {"use_cpu": True, "bf16": False, "report_to": "none", "max_length": 24, "max_steps": 1} | case.config
    model, tokenizer = tiny.model("llama", vocab_size=512), case.tokenizer()
    if isinstance(tokenizer, transformers.ProcessorMixin):  # TRL 1.9.2 then expects a composite model
        model.config.text_config = copy.copy(model.config)
    trainer = trl.SFTTrainer(
        model,
        trl.SFTConfig(str(folder), **config),
        train_dataset=case.dataset() if dataset is None else dataset,
        processing_class=tokenizer,
        formatting_func=case.formatting,
    )
    return trainer.train_dataset


def status_of(outcome):
    if isinstance(outcome, str):
        return "ran", outcome
    return "not-needed" if outcome.expected else "declined", outcome.code


def run(case, folder):
    from patchkit.patcher.report import JOURNAL

    with mock.patch.object(JOURNAL, "record", wraps=JOURNAL.record) as record:
        seen = observe(lambda: prepare(case, folder))
    return seen, [status_of(call.args[3]) for call in record.call_args_list]


def caching(folder):
    """For each of several settings in turn, the fingerprint and the passes that were not in the cache."""
    from dataclasses import replace

    import datasets

    from tests.dataset.cases import CASES, MASKS, TEMPLATE, fast

    base, results = CASES["chat"], {}
    if not (folder / "data").exists():
        base.dataset().save_to_disk(folder / "data")
    for name, case in {
        "first": base,
        "second": base,
        "length": replace(base, config={"max_length": 10}),
        "masks": replace(base, config=MASKS),
        "template": replace(base, tokenizer=lambda: fast(chat_template="!" + TEMPLATE)),
    }.items():
        stored = datasets.load_from_disk(str(folder / "data"))
        with watching(seen := {"warnings": [], "bars": []}):
            dataset = prepare(case, folder, stored)
        results[name] = dataset._fingerprint, len(seen["bars"]), dataset.to_list()
    return results


def main(mode, folder):
    if mode != "stock":
        import patchkit

        patchkit.patch_all(only="dataset")
    import multiprocess
    import trl

    from tests.dataset.releases import cases_of
    from tests.support import TRAINED

    assert trl.SFTTrainer
    gc.freeze()
    results = {"trl": trl.__version__, "caching": caching(folder)}
    spawns = mode == (
        "patched" if trl.__version__ == TRAINED[0] else "again"
    )  # the oldest gets no sequel, to save time
    for name, case in cases_of(trl.__version__).items():
        multiprocess.set_start_method("spawn" if spawns and name == "spawned" else "fork", force=True)
        if mode != "again" or name == "spawned":
            results[name] = run(case, folder)
    (folder / f"{mode}.pickle").write_bytes(pickle.dumps(results))
    gc.unfreeze()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
