"""The recipe's sections on the model and where it runs: `model`, `vocab` and `hardware`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from runner.config.section import Count, OneOrMore, Section, Switch, Word

NO_SHARDED_4_BITS = (
    "4-bit weights cannot be sharded, as transformers quantizes only a model that one process "
    "holds whole; use hardware.quantization=none with hardware=fsdp, or else hardware=4bit"
)


class Tokenizer(Section):
    """The `model.tokenizer` section: where a model that is trained from scratch gets its tokenizer."""

    vocab_size: int | None = Field(None, ge=257)
    """The vocabulary size of a new byte-level BPE tokenizer, which is trained on the training rows."""
    source: Word | None = None
    """The folder or Hub id of an existing tokenizer to use instead of training a new one."""


class Model(Section):
    """The `model` section: the base model to load, or the architecture to train from scratch."""

    source: Annotated[list[Word], Field(min_length=1), OneOrMore] | None = None
    """The base model: a Hub id, a folder, an earlier run, or `recipe:NAME` for the result of another recipe. If a list is given, the first entry that exists is used."""
    revision: Word | None = None
    """The branch, tag or commit to load when the base model comes from the Hub."""
    trust_remote_code: Switch = False
    """Whether to allow running Python code that comes with the base model."""
    allow_pickle: Switch = False
    """Whether to allow loading pickled `.bin` weights when the base model has no safetensors files."""
    processor_args: dict[str, Any] = {}
    """Settings of the model's processor, which turns images into inputs, such as `{do_image_splitting: false}`. They are saved with the model."""
    architecture: dict[str, Any] | None = None
    """The transformers config of a model to train from scratch, given as `model_type` and any other config fields. Set either this key or `model.source`."""
    tokenizer: Tokenizer | None = None
    """The tokenizer of a model that is trained from scratch."""

    @field_validator("tokenizer", mode="before")
    @classmethod
    def _accept_bare_source(cls, value: Any) -> Any:
        """Reads a bare string as the tokenizer's `source`."""
        return {"source": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _require_source_or_architecture(self) -> Self:
        if (self.source is None) == (self.architecture is None):
            raise ValueError("set either source or architecture")
        if self.architecture is None:
            if self.tokenizer:
                raise ValueError("tokenizer only applies with architecture")
        elif "model_type" not in self.architecture:
            raise ValueError("architecture needs a model_type, such as gpt2 or llama")
        elif not self.tokenizer or not (self.tokenizer.source or self.tokenizer.vocab_size):
            raise ValueError("architecture needs tokenizer.vocab_size or tokenizer.source")
        return self


class Vocab(Section):
    """The `vocab` section: which tokens are added, and how their embeddings are trained."""

    tokens: list[Annotated[Word, Field(min_length=1)]] | str | None = None
    """The tokens to add to the vocabulary: a list, a file with one token on each line, or `series` for the tokens that stand for the binned values of a numeric series, which series data adds anyway. A token that already exists keeps its embedding, which is then trained."""
    train: Literal["new", "all"] = "new"
    """Which embeddings are trained together with an adapter. `new` trains only the rows of `vocab.tokens` in the embedding matrix and the output head, and `all` trains every row of both."""
    untrained: Literal["train", "freeze"] = "train"
    """Whether a run with an adapter also trains the embeddings of chat-template tokens that the base model never learnt, or leaves them frozen."""
    init: Literal["spelling", "values"] = "spelling"
    """How the embedding of a new token is initialized. `spelling` starts it near the embeddings of the tokens that the original tokenizer splits its text into. `values` starts the tokens of a numeric series on a smooth curve, so that close values get similar embeddings."""
    rate_ratio: float = Field(1.0, gt=0)
    """The learning rate of the embeddings and the output head, as a multiple of `train.learning_rate`."""


class Hardware(Section):
    """The `hardware` section: the devices, the precision and the memory use of a run."""

    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """The kind of device to train on. `auto` picks a CUDA GPU if there is one, otherwise Apple's MPS, and otherwise the CPU."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The floating-point precision of training. `auto` picks bf16 on a CUDA GPU that supports it, fp16 on an older GPU unless the model overflows in fp16, and fp32 in all other cases."""
    quantization: Literal["none", "nf4"] = "none"
    """How the frozen base model's weights are stored during training. `nf4` quantizes them to 4 bits."""
    backend: Literal["transformers", "unsloth"] = "transformers"
    """The library that loads the model and adds the adapter."""
    matmul_precision: Literal["highest", "high", "medium"] = "highest"
    """The precision of float32 matrix multiplications on a CUDA GPU."""
    devices: Count = 1
    """The number of training processes on each machine. Each process gets one GPU, or an equal share of the CPU cores."""
    nodes: Count = 1
    """The number of machines that train together."""
    sharding: Literal["none", "fsdp"] = "none"
    """How the model is spread over the processes. With `none`, each holds the whole model. With `fsdp`, PyTorch's FSDP2 gives each an equal part of the weights, and in full tuning also of the gradients and the optimizer's state."""
    threads: Count | None = None
    """The number of CPU threads in each training process. By default, the available cores are divided among a run's processes, and among the trials of a sweep that run at the same time."""
    tokens_per_pass: Count | None = None
    """The most tokens in one micro-batch; a longer row gets a micro-batch to itself. By default, it is chosen from the model's size and the device's memory."""
    gradient_checkpointing: Switch = False
    """Whether to save memory by recomputing activations in the backward pass."""
    padded: Switch = False
    """Whether to pad the rows and run the plain transformers forward pass, instead of packing the rows without padding."""
    compile: Switch | Literal["auto"] = "auto"
    """Whether to compile the norms, the MLPs, LoRA's sums and the loss with `torch.compile` for training. `auto` compiles on a CUDA GPU if the run is long enough to repay the time that compiling takes."""

    @field_validator("compile", mode="wrap")
    @classmethod
    def _name_all_three_values(cls, value: Any, validate: Any) -> Any:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError(f"should be auto, true or false, not {value!r}") from None

    @field_validator("tokens_per_pass", "threads", mode="before")
    @classmethod
    def _auto_is_unset(cls, value: Any) -> Any:
        return None if value == "auto" else value
