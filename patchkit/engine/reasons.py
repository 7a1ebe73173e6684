"""Every reason that the engine gives for not making a saving. Imports no torch."""

from patchkit.patcher.reasons import Expected, Reason, Reasons

__all__ = ["Reason", "Why"]

_FOREIGN = "{code} is not code that patchkit knows, and "


class Why(Reasons):
    # Foreign code
    FOREIGN_HEAD = _FOREIGN + "may see logits or labels, so the head is not fused and no rows are packed. {remedy}"
    FOREIGN_LAYERS = _FOREIGN + "gets the padded batch: no packing, shared prompts, skipped rows or fusion. {remedy}"
    FOREIGN_GRADIENTS = _FOREIGN + "sees each micro-batch's gradient, so rows stay where stock puts them. {remedy}"
    FOREIGN_POSITIONS = "foreign code in the backbone changes the number of positions"
    FOREIGN_FORWARD = "{model}'s forward is not transformers' own, and may build its loss or its reward in another way"

    # The model as a whole
    PROMPT_LEARNING = "prompt-learning adapters add virtual tokens"
    WRAPPED = "the model is wrapped in {wrapper}, which patchkit does not support"
    SPLIT_MODEL = "the model is split across devices"
    COMPILED = "the model is compiled"
    OLD_PEFT = "PEFT {version} is installed, and patchkit needs {oldest} or later"
    ENCODER_DECODER = "the model is an encoder-decoder"
    MODEL_PARALLEL = "the model runs under tensor, context or sequence parallelism"
    DEEPSPEED_FEATURE = "DeepSpeed runs with {feature}, which patchkit does not support"
    SHARDED_AT_LOAD = "transformers sharded the model as it loaded it"
    PARTLY_SHARDED = "FSDP shards only a part of the model"
    OTHER_RANK = "on this sharded model all ranks take one path, and another has had to run as stock"
    MID_FORWARD = "the trainer asks from inside the model's forward, where ZeRO-3 gathers any weight that is looked at"
    QUANTISED_SHARDS = "the model is sharded, and quantised otherwise than to bitsandbytes' 4 bits"
    PROBE_FAILED = "{model} fails when patchkit tries its {what} on a few tokens: {error}"

    # The head and the model's own loss
    HEAD_CLASS = "the head is a {head}, not an nn.Linear, bare or with plain LoRA or trained tokens"
    HEAD_WEIGHT = "the head's weight is sharded, quantised or computed"
    HEAD_DTYPE = "the head's weight is {dtype}"
    HEAD_HOOKS = "the head has hooks, such as {hook}"
    HEAD_FORWARD = "the head's forward has been replaced"
    HEAD_BYPASSED = "the trainer reads the head's weight and bias, and those do not show its adapter"
    HEAD_CALLS = "{model}'s forward does not call its head once, on every position"
    LOGIT_TRANSFORM = "{model}'s forward does more to its logits than a constant scale and a tanh cap"
    FORWARD_BYPASSED = "the model's forward does more than call its backbone and its head, and the trainer bypasses it"
    TRANSFORM_CONFLICT = (
        "the trainer's head uses (logit scale, softcap) = {trainers}, but the model's forward uses {models}, so "
        "stock's log-probs for this model are probably wrong"
    )
    CACHE_LEAK = "use_cache is on, so stock lets packed sequences attend to each other"
    LOSS_FUNCTION = Expected("the model has a loss function of its own, {function}")
    LOSS_MODE = "{model}'s loss may differ in training"
    LOSS_FORM = "{model}'s loss is not just the cross-entropy of its logits"
    LABELS_USED = "{model} edits its labels, or its backbone reads them"

    # Packing: the model
    LAYER_TYPES = "{model} has layers of type {types}"
    ATTENTION_BACKEND = "patchkit does not know the attention back end {backend!r}"
    ATTENTION_INTERFACE = "{model} does not attend through transformers' attention interface alone"
    ATTENTION_MASK = "{model} masks its attention with {terms}"
    ATTENTION_OPTIONS = "{model} passes {options} to its attention"
    ATTENTION_WINDOWS = "{model} gives its mask and its attention different windows"
    NOT_CAUSAL = "{model} has attention that is not causal"
    NOT_SOFTMAX = "{model} has {backend} attention that is not a plain softmax"
    MIXES_TOKENS = "{model} mixes tokens outside attention, or does not take their positions from position_ids"
    ADAPTER_KIND = "adapters of the kind {kinds} may depend on the rest of the batch"
    LAYER_OUTPUTS = Expected("the model is set to return its layers' outputs")
    NEFTUNE = Expected("NEFTune gives each place in the padded batch its own noise")
    LAYERDROP = Expected("LayerDrop leaves out the same layers for a whole batch")
    SPECTRAL_NORM = Expected("spectral normalisation takes a step in every pass")
    EMBEDDING_OPTIONS = Expected("an embedding's gradient or weights depend on which ids the batch has")
    OUTLIERS = Expected("8-bit layers pick their outlier columns from every token of the padded batch")
    BATCH_ROUNDING = Expected("how a {module} rounds a token depends on the rest of the padded batch")
    SEPARATE_EXPERTS = Expected("which experts get a gradient, and so a weight decay, depends on the padding")
    TOKEN_NOISE = Expected("{model} draws random numbers for each token in training")
    IMAGE_FORM = "{model} does more with an image than put its features in the place of its tokens"
    NOT_A_DECODER = Expected("{model} is not a causal decoder with a backbone and a pad token")
    POOLING = "{model}'s reward comes from more than its backbone's states for the real tokens"

    # Packing: the batch
    OTHER_INPUTS = "the batch has {names}"
    IMAGE_LAYOUT = "the batch's images cannot be matched one by one with their placeholder tokens"
    INPUT_SHAPES = "the batch's ids, mask and positions are not one number for each target"
    NO_CONTEXT = "the loss reads a position that no token precedes"
    EMPTY_WINDOW = "the loss reads a masked position that has no token in its window"
    MASKED_TARGETS = "the loss reads masked positions"
    FLASH_PACKED = Expected("the batch is already packed for flash attention")
    FLASH_HOLES = "flash attention's window skips the holes in a mask"
    PACKED_LEAK = "this model lets the sequences of a packed row attend to each other"
    RECURRENT_PACKED = Expected("the batch is already packed, and stock's kernels decide if a recurrence restarts")
    RECURRENT_PADDING = Expected("a recurrent layer's state runs through the padding, and here that changes a result")

    # Packing: a call for real logits
    CACHE_WANTED = Expected("the caller gives a cache, or gets one because use_cache is on")
    UNUSUAL_CALL = Expected("the call has no ids, wants a tuple, or is under a checkpoint, torch.func or forward mode")
    BLIND_PADDING = Expected("some padding sees no token, and here {backend} attention does not give it zeros")
    PADDING_POSITIONS = Expected("{model} gives padding its positions in a way of its own")

    # Shared prompts and skipped rows
    PADDED = Expected("the rows stay padded")
    NO_SHARED_PREFIX = Expected("no two rows begin alike")
    RECURRENT_DROPOUT = Expected("a recurrent module has dropout, and may draw it anew for each row of a prompt")
    NO_IDLE_ROWS = Expected("no row has an advantage of 0")
    PADDING_GRADIENT = Expected("the loss on logits gives the padding a gradient")
    UNSPLITTABLE = Expected("this micro-batch cannot be split by row, and only some rows are at 0")
    OTHER_ROWS = "the model is not asked for just these rows' log-probs"
    RANKS_IN_STEP = Expected("under FSDP or ZeRO-3, every rank must make the same forward and backward passes")

    # Sampling
    OWN_GENERATE = Expected("{code} takes the place of transformers' generate, or of a part of its loop")
    DECODING_STRATEGY = Expected("generate neither samples nor is greedy: it uses beams, an assistant or the like")
    GENERATE_OPTIONS = Expected("generate is given {names}")
    PROMPT_LAYOUT = Expected(
        "the prompts are not left-padded token ids with consecutive positions on the model's device"
    )
    SHARDED_SAMPLING = Expected("the weights are sharded, so every rank must take the same steps")
    OUT_OF_STEP = Expected("the weights stay sharded, and with {what} the sampler could not keep to stock's passes")
    ROPE_RESCALES = Expected("the rows may grow past {length} tokens, where RoPE's scaling changes")
    CACHE_WINDOW = Expected("the rows may outgrow the window of stock's cache, which the model's mask does not have")
    OWN_CACHE = Expected("{model} keeps its recurrent state in a cache of its own kind")
    SAMPLER_MEMORY = Expected("the sampler ran out of memory, and could not divide the rows further")
    NO_DECODE_STEP = Expected("{part} has no fused decode step")
    UNCAPTURABLE = Expected("{model}'s forward waits for the device, so its steps are not replayed as a CUDA graph")

    # The fused layer
    UNFUSED_FORM = Expected("{module} has no fused form: {detail}")
    UNFUSED_CODE = Expected("{module} has hooks, or code that is not its library's")
    UNFUSED_WEIGHT = Expected("the weight of a {module} is quantised, sharded, offloaded or computed")
    UNFUSED_RANKS = Expected("under ZeRO-3, layers are fused only where all ranks agree to fuse the same ones")
    UNFUSED_ADAPTER = Expected("{adapters} have no fused form")
    FLOAT16_ADAPTERS = Expected("without autocast and a loss scale, the adapters' gradients need float32")
    TRAINED_ANGLES = Expected("the rotary angles are trained")
    CHECKPOINTING = Expected("checkpointing is by a wrapper, selects, or is reentrant on frozen input")
    OTHER_KERNELS = Expected("{owner} runs {modules}")
