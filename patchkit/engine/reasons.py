"""Every reason that the engine gives for not making a saving, with its remedy. Imports no torch."""

from patchkit.patcher.reasons import NO_REMEDY, NOT_NEEDED, Expected, Reason, Reasons

__all__ = ["Reason", "Why"]

_FOREIGN = "{code} is not code that patchkit knows, and "
_VOUCH = "If it treats each token alone, mark it with patchkit.tokenwise. Otherwise remove it while training."
_MODEL = "No setting changes that for this model."
_SHARD = "Use DDP, FSDP2 or DeepSpeed's ZeRO instead."
_SDPA = "Load the model with attn_implementation='sdpa'."
_PLAIN_HEAD = "Leave the head out of quantisation and offloading, and give it plain LoRA at most."
_NO_CACHE = "Set use_cache=False in the model's config."
_FOUR_BITS = "Load the model unquantised, or in bitsandbytes' 4 bits."


class Why(Reasons):
    # Foreign code
    FOREIGN_HEAD = _FOREIGN + "may see logits or labels", _VOUCH, "head"
    FOREIGN_LAYERS = _FOREIGN + "may expect the padded batch", _VOUCH, "packing"
    FOREIGN_GRADIENTS = (
        _FOREIGN + "sees each micro-batch's gradient",
        "If it does not care which rows share a micro-batch, mark it with patchkit.tokenwise.",
    )
    FOREIGN_POSITIONS = "your code in the model adds or drops tokens", "Add or drop them in the dataset instead."
    FOREIGN_FORWARD = (
        "{model}'s forward is not transformers' own, and may build its loss or its reward in another way",
        "Use transformers' own class for the model.",
    )

    # The model as a whole
    PROMPT_LEARNING = "prompt-learning adapters add virtual tokens", "Use LoRA instead.", "head"
    WRAPPED = (
        "the model is wrapped in {wrapper}, which patchkit does not support",
        "Give the trainer a transformers or PEFT model, uncompiled. On several GPUs, launch one process for each, "
        "with DDP, FSDP2 or DeepSpeed.",
        "head",
    )
    SPLIT_MODEL = (
        "the model is split across devices",
        "Load it on one device, not with device_map='auto'. If it does not fit, use FSDP2, ZeRO-3 or 4 bits.",
        "head",
    )
    COMPILED = "the model is compiled", "Set torch_compile=False, and do not compile the model yourself.", "head"
    OLD_PEFT = "PEFT {version} is installed, and patchkit needs {oldest} or later", "Run `pip install -U peft`.", "head"
    ENCODER_DECODER = "the model is an encoder-decoder", _MODEL, "head"
    MODEL_PARALLEL = "the model runs under tensor, context or sequence parallelism", _SHARD, "head"
    DEEPSPEED_FEATURE = (
        "DeepSpeed runs with {feature}, which patchkit does not support",
        "Train without that, or use FSDP2.",
        "head",
    )
    SHARDED_AT_LOAD = (
        "transformers sharded the model as it loaded it",
        "Load it unsharded, and set FSDP2 in the trainer's or accelerate's config.",
        "head",
    )
    PARTLY_SHARDED = "FSDP shards only a part of the model", "Shard the outermost model too.", "head"
    OTHER_RANK = (
        "all ranks of a sharded model must do the same, and another has had to run as stock",
        "Follow that rank's warning.",
    )
    MID_FORWARD = (
        "under ZeRO-3, this trainer computes its loss inside the model's forward",
        "Use ZeRO-2 or FSDP2 instead.",
    )
    QUANTISED_SHARDS = "the model is sharded, and quantised otherwise than to bitsandbytes' 4 bits", _FOUR_BITS, "head"
    PROBE_FAILED = (
        "{model} fails when patchkit tries its {what} on a few tokens: {error}",
        "If the model trains without patchkit, report this error to patchkit's maintainers.",
        "packing",
    )

    # The head and the model's own loss
    HEAD_CLASS = "the head is a {head}, not an nn.Linear, bare or with plain LoRA or trained tokens", _PLAIN_HEAD
    HEAD_WEIGHT = "the head's weight is sharded, quantised or computed", _PLAIN_HEAD
    HEAD_DTYPE = "the head's weight is {dtype}", "Load the model in float32, bfloat16 or float16."
    HEAD_HOOKS = "the head has hooks, such as {hook}", "Remove them while training."
    HEAD_FORWARD = "the head's forward has been replaced", "Keep the head's own forward, and do not offload it."
    HEAD_BYPASSED = (
        "the trainer reads the head's weight and bias, and those do not show its adapter",
        "Leave the head out of target_modules, or put it in modules_to_save.",
    )
    HEAD_CALLS = "{model}'s forward does not call its head once, on every position", _MODEL
    LOGIT_TRANSFORM = "{model}'s forward does more to its logits than a constant scale and a tanh cap", _MODEL
    FORWARD_BYPASSED = (
        "the model's forward does more than call its layers and its head, and the trainer bypasses it",
        "Use transformers' own forward for the model.",
    )
    TRANSFORM_CONFLICT = (
        "the trainer's head uses (logit scale, softcap) = {trainers}, but the model's forward uses {models}, so "
        "stock's log-probs for this model are probably wrong",
        "Try a newer TRL. If the two still differ, report it to TRL's maintainers.",
    )
    CACHE_LEAK = "use_cache is on, so stock lets packed sequences attend to each other", _NO_CACHE
    LOSS_FUNCTION = Expected("the model has a loss function of its own, {function}"), _MODEL
    LOSS_MODE = "{model}'s loss may differ between training and evaluation", _MODEL
    LOSS_FORM = (
        "{model}'s loss is not just the cross-entropy of its logits",
        "If its config adds a term that you do not need, such as a z-loss, turn that off.",
    )
    LABELS_USED = "{model} edits its labels, or its layers read them", _MODEL

    # Packing: the model
    LAYER_TYPES = "{model} has layers of type {types}", _MODEL, "packing"
    ATTENTION_BACKEND = "patchkit does not know attn_implementation={backend!r}", _SDPA, "packing"
    ATTENTION_INTERFACE = (
        "{model} has attention code of its own, in the place of transformers' shared functions",
        "Try a newer transformers, without trust_remote_code.",
        "packing",
    )
    ATTENTION_MASK = (
        "{model}'s attention mask is not a plain causal one: it has {terms}",
        "If the model is loaded with flash attention, try attn_implementation='sdpa'.",
        "packing",
    )
    ATTENTION_OPTIONS = "{model}'s attention uses {options}", "Try attn_implementation='eager'.", "packing"
    ATTENTION_WINDOWS = "{model}'s sliding window under flash attention differs from its mask's", _SDPA, "packing"
    NOT_CAUSAL = "{model} has attention that is not causal", _MODEL, "packing"
    NOT_SOFTMAX = "{model} has {backend} attention that is not a plain softmax", _MODEL, "packing"
    MIXES_TOKENS = (
        "{model} mixes tokens outside attention, or does not take their positions from position_ids",
        _MODEL,
        "packing",
    )
    ADAPTER_KIND = "adapters of the kind {kinds} may depend on the rest of the batch", "Use LoRA or DoRA.", "packing"
    LAYER_OUTPUTS = (
        Expected("the model is set to return its layers' outputs"),
        "Turn off output_hidden_states and output_attentions, unless you read them.",
    )
    NEFTUNE = (
        Expected("NEFTune gives each place in the padded batch its own noise"),
        "Unset neftune_noise_alpha, if you can do without it.",
    )
    LAYERDROP = Expected("LayerDrop leaves out the same layers for a whole batch"), "Set layerdrop=0 in the config."
    SPECTRAL_NORM = Expected("spectral normalisation takes a step in every pass"), "Train without it, if you can."
    EMBEDDING_OPTIONS = (
        Expected("an embedding's gradient or weights depend on which ids the batch has"),
        "Build it without sparse, max_norm and scale_grad_by_freq.",
    )
    OUTLIERS = (
        Expected("8-bit layers pick their outlier columns from every token of the padded batch"),
        "Load the model in 4 bits, or set llm_int8_threshold=0.",
    )
    BATCH_ROUNDING = Expected("how a {module} rounds a token depends on the rest of the padded batch"), _FOUR_BITS
    SEPARATE_EXPERTS = (
        Expected("which experts get a gradient, and so a weight decay, depends on the padding"),
        "Use transformers 5, or freeze the experts.",
    )
    TOKEN_NOISE = (
        Expected("{model} draws random numbers for each token in training"),
        "Set the router's noise to 0 in the config, if it has such a field.",
    )
    IMAGE_FORM = "{model} does more with an image than put its features in the place of its tokens", _MODEL, "packing"
    NOT_A_DECODER = (
        Expected("{model} is not a causal decoder with a pad token"),
        "If it is a decoder, set pad_token_id in its config.",
    )
    POOLING = "{model}'s reward comes from more than its hidden states for the real tokens", _MODEL

    # Packing: the batch
    OTHER_INPUTS = (
        "the batch has {names}, which patchkit cannot pack",
        "If the model does not need that, leave it out of the batch.",
        "packing",
    )
    IMAGE_LAYOUT = (
        "the batch's images cannot be matched one by one with their placeholder tokens",
        "Do not truncate or pack rows that have images: set max_length=None and packing=False.",
        "packing",
    )
    INPUT_SHAPES = (
        "the batch's input_ids, attention_mask and position_ids are not all [rows, tokens]",
        "Give them that shape in the collator.",
    )
    NO_CONTEXT = (
        "the loss reads a position that no token precedes",
        "Give padding, and each row's first token, the label -100, or pad on the right.",
    )
    EMPTY_WINDOW = "the loss reads padding that has no token in its sliding window", "Give padding the label -100."
    MASKED_TARGETS = "the loss reads positions that attention_mask hides", "Give those positions the label -100."
    FLASH_PACKED = (
        Expected("the batch is already packed for flash attention"),
        "For fused layers too, load the model with attn_implementation='sdpa'.",
    )
    FLASH_HOLES = "attention_mask has zeros inside a row, which flash attention's sliding window skips", _SDPA
    PACKED_LEAK = (
        "this model lets the sequences of a packed row attend to each other",
        "Set packing=False and padding_free=False: patchkit removes the padding itself.",
    )
    RECURRENT_PACKED = (
        Expected("the batch is already packed, and a recurrent layer may carry its state across the sequences"),
        "Set packing=False and padding_free=False: patchkit removes the padding itself.",
    )
    RECURRENT_PADDING = (
        Expected("a recurrent layer's state runs through the padding, and here that changes a result"),
        "Pad on the right, where the trainer allows it.",
    )

    # Packing: a call for real logits
    CACHE_WANTED = Expected("your loss passes the model a cache, or gets one because use_cache is on"), _NO_CACHE
    UNUSUAL_CALL = (
        Expected("your loss calls the model without input_ids, for a tuple, or under a checkpoint or torch.func"),
        "Call it directly, with input_ids and return_dict=True.",
    )
    BLIND_PADDING = (
        Expected("your loss gets logits for left padding, which patchkit cannot match under {backend} attention"),
        "Pad on the right.",
    )
    PADDING_POSITIONS = Expected("{model} numbers the padding's positions in a way of its own"), _MODEL

    # Shared prompts and skipped rows
    PADDED = Expected("the rows stay padded"), "See the reason for `packing` or `head`."
    NO_SHARED_PREFIX = Expected("no two rows begin alike"), NOT_NEEDED
    RECURRENT_DROPOUT = (
        Expected("a recurrent layer has dropout, and may draw it anew for each row of a prompt"),
        "Set lora_dropout=0, or disable_dropout=True.",
    )
    NO_IDLE_ROWS = Expected("no row has an advantage of 0"), NOT_NEEDED
    PADDING_GRADIENT = Expected("your loss gives the padding a gradient"), "Mask the padding out of the loss."
    UNSPLITTABLE = (
        Expected("only some rows have an advantage of 0, and an unpacked batch cannot be split here"),
        "See the reason for `packing`.",
    )
    OTHER_ROWS = (
        "the trainer scores other rows than those that it has advantages for",
        "Score each micro-batch whole, in one call of the model.",
    )
    RANKS_IN_STEP = (
        Expected("under FSDP or ZeRO-3, every rank must make the same forward and backward passes"),
        "Use DDP or ZeRO-2, if the model fits.",
    )

    # Sampling
    OWN_GENERATE = (
        Expected("{code} takes the place of transformers' generate, or of a part of its loop"),
        "Leave generate as it is, and pass your changes as logits processors.",
    )
    DECODING_STRATEGY = (
        Expected("generate is set to use beams, an assistant or the like"),
        "Use plain sampling or greedy decoding, with num_beams=1.",
    )
    GENERATE_OPTIONS = (
        "generate is given {names}, which patchkit's sampler does not take",
        "Leave that out of the trainer's config, generation_kwargs and the model's generation_config.",
    )
    PROMPT_LAYOUT = (
        "the prompts are not left-padded token ids with consecutive positions on the model's device",
        "Pad on the left, end each prompt with text, and move it to the model's device.",
    )
    SHARDED_SAMPLING = (
        "the weights are sharded by FSDP1, or generate is given synced_gpus=False",
        "Use FSDP2, and leave synced_gpus unset.",
    )
    OUT_OF_STEP = (
        "the weights stay sharded while sampling, and then patchkit's sampler does not take {what}",
        "Set ds3_gather_for_generation=True, and leave room for the whole model on each GPU.",
    )
    ROPE_RESCALES = (
        "the rows may grow past {length} tokens, where RoPE's scaling changes",
        "Lower max_completion_length or max_new_tokens, so that prompt and completion stay within that.",
    )
    CACHE_WINDOW = (
        "the rows may outgrow the config's sliding_window, which this model applies only to generate's cache",
        "Lower max_completion_length or max_new_tokens, or set sliding_window=None if the model has no window.",
    )
    OWN_CACHE = "{model} keeps its recurrent state in a cache of its own kind", "Try a newer transformers."
    SAMPLER_MEMORY = (
        "the sampler ran out of memory, and could not divide the rows further",
        "Sample fewer or shorter completions at a time, or free some GPU memory.",
    )
    NO_DECODE_STEP = Expected("{part} is fused in training, but not in sampling"), NO_REMEDY
    UNCAPTURABLE = Expected("{model}'s forward waits for the GPU, so sampling cannot use a CUDA graph"), _MODEL

    # The fused layer
    UNFUSED_FORM = (
        "patchkit has no fused form of {module}: {detail}",
        "If that comes from a setting, such as attention_dropout or modules_to_save, change it. Otherwise there is "
        "nothing to do: the other savings stay.",
    )
    UNFUSED_CODE = (
        Expected("{module} has hooks, or code that is not its library's"),
        "Remove them while training, or hook the whole decoder layer instead.",
    )
    UNFUSED_WEIGHT = (
        "the weight of a {module} is quantised, sharded, offloaded or computed in a way that patchkit does not fuse",
        "Keep the weights on the GPU, unquantised or in bitsandbytes' 4 bits with the model's dtype as "
        "bnb_4bit_compute_dtype.",
    )
    UNFUSED_RANKS = (
        Expected("under ZeRO-3, layers are fused only where all ranks agree to fuse the same ones"),
        "Follow any other rank's warning. With a loss of your own, use ZeRO-2 or FSDP2.",
    )
    UNFUSED_ADAPTER = (
        "patchkit does not fuse {adapters}",
        "Use one unmerged LoRA or DoRA adapter at a time, with lora_bias=False.",
    )
    FLOAT16_ADAPTERS = (
        "the adapters are in float32 on a float16 model, without mixed precision",
        "Set fp16=True, or load the model in bfloat16.",
    )
    TRAINED_ANGLES = "RoPE's frequencies are trained", "Freeze them."
    CHECKPOINTING = (
        "gradient checkpointing is selective, wraps a part of a layer, or is reentrant where that cannot be fused",
        "Use the trainer's own checkpointing, with use_reentrant=False and no context_fn.",
    )
    OTHER_KERNELS = (
        Expected("{owner} runs {modules}"),
        "For patchkit's kernels, turn off use_liger_kernel or use_kernels.",
    )
