"""Keep the script from saving, uploading and reporting, and from starting processes that would."""

import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import MethodType
from typing import Any, NoReturn

from patchkit.cli.verification.hooks import Wrapper, around, intercept, when_imported

ENVIRONMENT = {"WANDB_MODE": "disabled", "SWANLAB_MODE": "disabled", "HF_HUB_DISABLE_TELEMETRY": "1"}

_ARGUMENTS = {
    "push_to_hub": False,
    "log_completions_hub_repo": None,
    "enable_jit_checkpoint": False,
    "eval_on_start": False,
    "load_best_model_at_end": False,
}
_ALWAYS_SKIPPED = (
    "transformers.trainer:Trainer.save_model",
    "transformers.trainer:Trainer.push_to_hub",
    "transformers.trainer:Trainer.init_hf_repo",
    "transformers.utils.hub:PushToHubMixin.push_to_hub",
    "accelerate.accelerator:Accelerator.init_trackers",
    "accelerate.accelerator:Accelerator.save_state",
    "accelerate.accelerator:Accelerator.save_model",
    "datasets.arrow_dataset:Dataset.push_to_hub",
    "datasets.dataset_dict:DatasetDict.push_to_hub",
)
# These may write to a temporary folder, where a script puts what it means to load again.
_SAVERS = (
    "transformers.configuration_utils:PretrainedConfig.save_pretrained",
    "transformers.configuration_utils:PreTrainedConfig.save_pretrained",
    "transformers.generation.configuration_utils:GenerationConfig.save_pretrained",
    "transformers.modeling_utils:PreTrainedModel.save_pretrained",
    "transformers.tokenization_utils_base:PreTrainedTokenizerBase.save_pretrained",
    "transformers.processing_utils:ProcessorMixin.save_pretrained",
    "peft.peft_model:PeftModel.save_pretrained",
    "safetensors.torch:save_file",
    "torch.serialization:save",
)
_UPLOADS = "create_commit preupload_lfs_files upload_file upload_folder upload_large_folder create_branch create_tag"
_LAUNCHERS = (
    "torch.multiprocessing.spawn:start_processes",
    "torch.distributed.launcher.api:launch_agent",
    "accelerate.utils.launch:prepare_simple_launcher_cmd_env",
)
_TRL_REPORTERS = {"LogCompletionsCallback", "WeaveCallback", "WinRateCallback"}


class Guards:
    def __init__(self, scratch: Path, refuse: Callable[[str], NoReturn]) -> None:
        self._scratch, self._refuse = scratch.resolve(), refuse

    def install(self) -> None:
        for target in _ALWAYS_SKIPPED:
            intercept(target, _skip)
        for target in _SAVERS:
            intercept(target, self._save)
        for target in _LAUNCHERS:
            intercept(target, self._launch)
        intercept("transformers.training_args:TrainingArguments.__post_init__", self._new_arguments)
        intercept("transformers.trainer:Trainer.__init__", self._new_trainer)
        intercept("transformers.trainer_callback:CallbackHandler.add_callback", _add_callback)
        intercept("transformers.trainer_callback:CallbackHandler.call_event", _call_event)
        when_imported("huggingface_hub.hf_api", _close_the_hub)

    def _save(self, original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
        """The place is each saver's second argument. It may be a buffer, as when a tensor is pickled."""
        place = next(iter([*args[1:], *filter(None, map(kwargs.get, ("save_directory", "filename", "f")))]), None)
        if isinstance(place, str | os.PathLike) and not Path(place).resolve().is_relative_to(self._scratch):
            print(f"patchkit verify: nothing was saved to {place}", file=sys.stderr)
            return None
        return original(*args, **kwargs)

    def _launch(self, *_: Any, **__: Any) -> NoReturn:
        self._refuse("it starts other processes to train in. Give verify the training script itself")

    def _new_arguments(self, original: Wrapper, arguments: Any) -> None:
        original(arguments)
        self._disarm(arguments)

    def _new_trainer(self, original: Wrapper, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
        for value in *args, *kwargs.values():  # the script may have changed its arguments since it made them
            if hasattr(type(value), "get_process_log_level"):
                self._disarm(value)
        original(trainer, *args, **kwargs)

    def _disarm(self, arguments: Any) -> None:
        if arguments.deepspeed or arguments.fsdp:
            self._refuse("it uses DeepSpeed or FSDP, whose gradients verify cannot read. Verify it without them")
        vars(arguments).update({name: value for name, value in _ARGUMENTS.items() if name in vars(arguments)})
        arguments.report_to = []
        real = Path(arguments.output_dir).resolve()
        if not real.is_relative_to(self._scratch):
            arguments.output_dir = tempfile.mkdtemp(dir=self._scratch)
            for checkpoint in real.glob("checkpoint-*"):  # to resume from
                Path(arguments.output_dir, checkpoint.name).symlink_to(checkpoint)


def _skip(*_: Any, **__: Any) -> None:
    return None


def _add_callback(original: Wrapper, handler: Any, callback: Any) -> None:
    kinds = (callback if isinstance(callback, type) else type(callback)).__mro__
    if not any(map(_reports, kinds)):
        original(handler, callback)


def _reports(kind: type) -> bool:
    home = kind.__module__
    return home.startswith("transformers.integrations.") or (
        home.startswith("trl.") and kind.__name__ in _TRL_REPORTERS
    )


def _call_event(original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    control = original(*args, **kwargs)
    control.should_save = control.should_evaluate = False
    return control


def _close_the_hub(module: Any) -> None:
    def create_repo(_: Wrapper, api: Any, repo_id: str, **__: Any) -> Any:
        return module.RepoUrl(f"{api.endpoint}/{repo_id}", endpoint=api.endpoint)

    for name, wrapper in {"create_repo": create_repo, **dict.fromkeys(_UPLOADS.split(), _skip)}.items():
        around(module.HfApi, name, wrapper)
        if isinstance(function := getattr(module, name, None), MethodType):  # bound to the default client, too early
            setattr(module, name, getattr(function.__self__, name))
