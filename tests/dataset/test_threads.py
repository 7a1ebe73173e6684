from tests.support import python


def test_the_tokenizers_threads_after_a_map_in_workers_and_after_a_fork():
    python(
        """
        import multiprocessing, os, patchkit
        os.environ.pop("TOKENIZERS_PARALLELISM", None)
        os.environ["RAYON_NUM_THREADS"] = "7"
        patchkit.patch_all(only="dataset")
        import datasets, trl
        from tests.dataset import cases
        from tests.trainers import tiny

        def prepare(tokenizer):
            rows = datasets.Dataset.from_dict({"text": ["some of the same words, again and again"] * 50})
            args = trl.SFTConfig(use_cpu=True, bf16=False, report_to="none")
            trainer = trl.SFTTrainer(tiny.model("llama"), args, train_dataset=rows, processing_class=tokenizer)
            return {path.backend or path.code for path in patchkit.report().paths}

        def threads():
            return set(os.listdir("/proc/self/task"))

        def child():
            os._exit("tokenizer-forked" not in prepare(tokenizer))

        datasets.Dataset.from_dict({"a": [1, 2]}).map(dict, num_proc=2)
        tokenizer = cases.fast()
        tiny.model("llama")
        before = threads()
        assert "batched tokenizer" in prepare(tokenizer)
        assert len(threads() - before) >= 7

        os.environ["TOKENIZERS_PARALLELISM"] = "true"
        os.putenv("TOKENIZERS_PARALLELISM", "true")
        process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
        process.start()
        process.join(120)
        assert process.exitcode == 0

        del os.environ["TOKENIZERS_PARALLELISM"]
        tokenizer.backend_tokenizer.model.dropout = 0.5
        assert "tokenizer-dropout" in prepare(tokenizer)
    """,
        OMP_NUM_THREADS=1,
    )
