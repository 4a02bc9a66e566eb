"""Every setting: its type, range, default and meaning. The defaults are microgpt's."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from jaxgpt.errors import UserError

MAX_SAMPLED = 2**28

Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Natural = Annotated[int, Meta(ge=0, le=2**31 - 1)]
# The upper bound keeps out infinity, and whatever float32 would turn into it.
Amount = Annotated[float, Meta(ge=0, le=3e38)]
Positive = Annotated[float, Meta(ge=1e-30, le=3e38)]
Fraction = Annotated[float, Meta(ge=0, lt=1)]
Share = Annotated[float, Meta(gt=0, le=1)]
Option = bool | int | Annotated[float, Meta(ge=-3e38, le=3e38)] | str


def doc(text: str) -> Meta:
    return Meta(description=text)


class Section(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Data(Section, frozen=True):
    """What to train on."""

    path: Annotated[
        str | tuple[str, ...], doc("files, folders or URLs; empty for the bundled names")
    ] = ""
    mode: Annotated[Literal["lines", "stream"], doc("a document per line, or one text")] = "lines"
    tokenizer: Annotated[str, doc("char, word, byte, bpe, or a tokenizer.json")] = "char"
    vocab_size: Annotated[int, Meta(ge=257, le=2**24), doc("most tokens that bpe learns")] = 4096
    valid: Annotated[Fraction | str, doc("share held out for validation, or its own file")] = 0.05
    test: Annotated[Fraction | str, doc("share held out for testing, or its own file")] = 0.05
    encoding: Annotated[str, doc("the file's text encoding")] = "utf-8"
    split: Annotated[
        Literal["content", "end"], doc("hold out by a hash of the content, or at the end")
    ] = "content"
    answer_field: Annotated[str, doc("the column or key with each prompt's answer")] = ""
    answer_after: Annotated[str, doc("in each line, the answer follows the last of this")] = ""
    task: Annotated[str, doc("addition, modular, recall or a plugin's, in place of a file")] = ""
    format: Annotated[
        Literal["auto", "text", "csv", "jsonl", "json", "parquet"], doc("auto: by a file's ending")
    ] = "auto"
    field: Annotated[str, doc("the column or key with the text or prompt")] = ""
    separator: Annotated[str, doc("a line with just this text ends a document")] = "<|endoftext|>"

    def __post_init__(self) -> None:
        if self.valid_share + self.test_share >= 1:
            raise UserError("data.valid and data.test leave nothing to train on; lower them")
        if self.task and (self.tokenizer != "char" or self.answer_after or self.answer_field):
            raise UserError("data.task has its own tokens and answers; leave their settings out")
        if self.task and (self.path or self.held_out_files):
            raise UserError("data.task makes its own examples; leave out the task or the file")
        if "" in (self.valid, self.test):
            raise UserError("data.valid and data.test cannot be empty; give a share or a file")
        if self.answer_after and self.answer_field:
            raise UserError("data.answer_after and data.answer_field both say where answers are")
        if self.answer_field and self.answer_field == self.field:
            raise UserError("data.field and data.answer_field are the same; change one")

    @property
    def paths(self) -> tuple[str, ...]:
        return (self.path,) * bool(self.path) if isinstance(self.path, str) else self.path

    @property
    def name(self) -> str:
        return ", ".join(self.paths) or "the bundled names"

    @property
    def held_out_files(self) -> dict[str, str]:
        splits = {"valid": self.valid, "test": self.test}
        return {name: value for name, value in splits.items() if isinstance(value, str)}

    @property
    def valid_share(self) -> float:
        """Of `path`. A split with its own file takes none."""
        return 0.0 if isinstance(self.valid, str) else self.valid

    @property
    def test_share(self) -> float:
        return 0.0 if isinstance(self.test, str) else self.test

    @property
    def has_answers(self) -> bool:
        return bool(self.answer_field or self.answer_after or self.task)


class Model(Section, frozen=True):
    """The architecture. A new dropout rate, init_std or float option compiles nothing."""

    vocab_size: Annotated[Count, doc("filled in from the tokenizer")] = 27
    layers: Annotated[Count, doc("transformer blocks")] = 1
    width: Annotated[Count, doc("size of the residual stream")] = 16
    heads: Annotated[Count, doc("attention heads")] = 4
    context: Annotated[Count, doc("tokens that the model sees at once")] = 16
    norm: Annotated[str, doc("rms, layer, none or a plugin's")] = "rms"
    activation: Annotated[
        str, doc("relu, relu2, gelu, gelu_tanh, silu, swiglu, geglu or a plugin's")
    ] = "relu"
    mlp: Annotated[str, doc("dense or a plugin's")] = "dense"
    mlp_ratio: Annotated[Positive, doc("hidden units per unit of width")] = 4.0
    attention: Annotated[str, doc("softmax or a plugin's")] = "softmax"
    position: Annotated[Literal["learned", "rope", "none"], doc("how positions are encoded")] = (
        "learned"
    )
    dropout: Annotated[Fraction, doc("on embeddings, attention weights and branches")] = 0.0
    attention_bias: Annotated[bool, doc("biases on the attention projections")] = False
    mlp_bias: Annotated[bool, doc("biases in the MLP")] = False
    output_bias: Annotated[bool, doc("a bias on the logits")] = False
    norm_gain: Annotated[bool, doc("a learned gain after each norm")] = False
    norm_bias: Annotated[bool, doc("a learned bias after each norm")] = False
    tied: Annotated[bool, doc("use the token embedding as the output matrix")] = False
    embedding_norm: Annotated[bool, doc("a norm after the embedding")] = True
    final_norm: Annotated[bool, doc("a norm before the output matrix")] = False
    qk_norm: Annotated[bool, doc("RMS-normalise queries and keys")] = False
    init: Annotated[
        Literal["normal", "gpt2", "fan_in", "torch", "zero"], doc("how matrices start")
    ] = "normal"
    init_std: Annotated[Amount, doc("spread of embeddings; of all under normal and gpt2")] = 0.08
    mup: Annotated[bool, doc("maximal update parametrisation")] = False
    base_width: Annotated[Count, doc("the width at which muP changes no rate or spread")] = 64
    block: Annotated[str, doc("transformer or a plugin's")] = "transformer"
    given_kv_heads: Annotated[Natural, doc("heads of keys and values; 0 for as many as heads")] = (
        field(default=0, name="kv_heads")
    )
    given_head_size: Annotated[Natural, doc("size of each head; 0 for width / heads")] = field(
        default=0, name="head_size"
    )
    rope_base: Annotated[Positive, doc("base of RoPE's wavelengths")] = 10_000.0
    norm_eps: Annotated[Positive, doc("added to the mean square in each norm")] = 1e-5
    norm_place: Annotated[
        Literal["pre", "post"], doc("normalise each branch's input, or the sum after it")
    ] = "pre"
    qkv_bias: Annotated[bool, doc("biases on queries, keys and values alone")] = False
    qk_gain: Annotated[bool, doc("a learned gain after each QK norm")] = False
    logit_softcap: Annotated[Amount, doc("tanh keeps the logits within this; 0 for no cap")] = 0.0
    options: tuple[tuple[str, Option], ...] = ()
    """The keys `options.NAME`. They live here so that a model is all that `gpt_apply` needs."""

    def __post_init__(self) -> None:
        if self.heads > 0 and not self.given_head_size and self.width % self.heads:
            raise UserError(
                f"model.heads ({self.heads}) must divide model.width ({self.width}); change one"
            )
        if self.given_kv_heads and self.heads % self.given_kv_heads:
            raise UserError(
                f"model.kv_heads ({self.kv_heads}) must divide model.heads ({self.heads}); "
                "change one"
            )
        if self.qk_gain and not self.qk_norm:
            raise UserError("model.qk_gain is the gain of model.qk_norm; set both or neither")
        if self.position == "rope" and self.head_size % 2:
            raise UserError(
                f"rope needs an even head size, not {self.head_size}; change model.heads or "
                "model.head_size"
            )

    @property
    def kv_heads(self) -> int:
        return self.given_kv_heads or self.heads

    @property
    def head_size(self) -> int:
        return self.given_head_size or self.width // self.heads

    @property
    def widening(self) -> float:
        """The factor that muP corrects for; 1 without muP."""
        return self.width / self.base_width if self.mup else 1.0


class Optim(Section, frozen=True):
    """The optimizer. Its numbers are traced: a new value compiles nothing."""

    name: Annotated[str, doc("adam, adamw, muon, sgd, lion or a plugin's")] = "adam"
    lr: Annotated[Amount, doc("peak learning rate")] = 0.01
    embedding_lr_scale: Annotated[Amount, doc("multiplies the rate for embeddings")] = 1.0
    output_lr_scale: Annotated[Amount, doc("multiplies the rate for the output matrix")] = 1.0
    vector_lr_scale: Annotated[Amount, doc("multiplies the rate for gains and biases")] = 1.0
    b1: Annotated[Fraction, doc("decay of the first moment; SGD's momentum")] = 0.85
    b2: Annotated[Fraction, doc("decay of the second moment")] = 0.99
    eps: Annotated[Positive, doc("added to Adam's denominator")] = 1e-8
    muon_momentum: Annotated[Fraction, doc("Muon's momentum on hidden matrices")] = 0.95
    weight_decay: Annotated[Amount, doc("on matrices; L2 for adam, otherwise decoupled")] = 0.0
    clip: Annotated[Amount, doc("largest gradient norm; 0 for no clipping")] = 0.0
    warmup: Annotated[Natural, doc("steps over which the rate rises")] = 0
    schedule: Annotated[
        Literal["constant", "linear", "cosine", "wsd"], doc("the rate after the warm-up")
    ] = "linear"
    final_ratio: Annotated[float, Meta(ge=0, le=1), doc("share of the rate it decays to")] = 0.0
    decay_share: Annotated[Share, doc("share of the schedule over which wsd decays")] = 0.4
    nesterov: Annotated[bool, doc("Nesterov momentum in SGD and Adam, also beside Muon")] = False

    def __post_init__(self) -> None:
        if self.nesterov and self.name == "lion":
            raise UserError("lion has no Nesterov momentum; leave optim.nesterov out")


class Train(Section, frozen=True):
    """How long to train, and how."""

    steps: Annotated[Count, doc("optimizer steps")] = 1000
    batch: Annotated[Count, doc("documents or windows per step, over all devices")] = 1
    accumulate: Annotated[Count, doc("passes that a batch is cut into, to save memory")] = 1
    dtype: Annotated[Literal["float32", "bfloat16"], doc("of the computation")] = "float32"
    eval_every: Annotated[
        Natural | Literal["epoch"], doc("steps between validations, epoch, or 0: only at the end")
    ] = 0
    save_every: Annotated[Natural, doc("steps between checkpoints; 0: by the clock")] = 0
    keep: Annotated[Literal["last", "best"], doc("which model the run stands for")] = "last"
    remat: Annotated[bool, doc("recompute each block in the backward pass, to save memory")] = False
    devices: Annotated[Natural, doc("how many devices to use; 0 for all that help")] = 0
    sharding: Annotated[
        Literal["data", "full"], doc("split the batch, or the weights and moments too")
    ] = "data"
    loss: Annotated[str, doc("cross_entropy, precise_cross_entropy or a plugin's")] = (
        "cross_entropy"
    )
    log: Annotated[tuple[str, ...], doc("further metrics to record at each step")] = ()
    keep_every: Annotated[Natural, doc("steps between weights that are kept; 0 for none")] = 0
    metric: Annotated[
        Literal["loss", "accuracy", "exact_match"],
        doc("what picks the kept model, ranks a sweep and decides a comparison"),
    ] = "loss"
    target: Annotated[Amount, doc("stop once the validation metric reaches this; 0: never")] = 0.0
    tokens: Annotated[Amount, doc("train on so many tokens, in place of steps")] = 0.0
    flops: Annotated[Amount, doc("train for so much arithmetic, in place of steps")] = 0.0
    tokens_per_parameter: Annotated[Amount, doc("a budget that grows with the model")] = 0.0

    def __post_init__(self) -> None:
        if self.accumulate > self.batch:
            raise UserError(
                f"train.accumulate ({self.accumulate}) cannot exceed train.batch ({self.batch})"
            )
        if self.metric != "loss" and self.target > 1:
            raise UserError(f"{self.metric} is a share, so train.target must be 1 at most")

    @property
    def eval_interval(self) -> int | Literal["epoch"]:
        """By default, a run with a target is evaluated 100 times, and any other at its end."""
        return self.eval_every or (-(-self.steps // 100) if self.target else self.steps)


class Sample(Section, frozen=True):
    """Defaults for sampling."""

    count: Annotated[int, Meta(ge=0, le=10**7), doc("how many samples")] = 20
    length: Annotated[int, Meta(ge=1, le=10**6), doc("most tokens in a sample")] = 16
    temperature: Annotated[Amount, doc("0 always picks the likeliest token")] = 0.5
    top_k: Annotated[Natural, doc("pick among the K likeliest tokens; 0 for all")] = 0
    top_p: Annotated[Share, doc("pick among the fewest tokens that reach this share")] = 1.0
    prompt: Annotated[str, doc("text to continue")] = ""
    stop: Annotated[str, doc("end a sample once it holds this text")] = ""

    def __post_init__(self) -> None:
        if self.count * self.length > MAX_SAMPLED:
            raise UserError(
                f"sample.count × sample.length is over the limit of {MAX_SAMPLED:,}; lower one"
            )


class Config(Section, frozen=True):
    """All that defines a run."""

    seed: Annotated[int, Meta(ge=0, le=2**32 - 1), doc("of weights, batches and dropout")] = 0
    data: Data = Data()
    model: Model = Model()
    optim: Optim = Optim()
    train: Train = Train()
    sample: Sample = Sample()

    @property
    def scores(self) -> tuple[str, ...]:
        """What a run measures beside the loss, in training and in validation."""
        if self.data.has_answers:
            return ("accuracy", "exact_match")
        return ("accuracy",) if self.train.metric == "accuracy" else ()

    @property
    def options(self) -> dict[str, Option]:
        """The settings that plugins declare."""
        return dict(self.model.options)
