"""This module has the types and functions with which a model family is declared.

A *role* names the job of a tensor, whatever a family calls it on disk. `ROLE_KINDS` lists them.
Many fields are functions of `s`, the model's `Sizes`, as in `lambda s: (s.vocab, s.hidden)`.
"""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal, NamedTuple

from dcp_hf.model_config import Config, Size, Sizes
from dcp_hf.pieces import Expr, Shape

# A function that tells whether something is true of the layer with a given number.
LayerTest = Callable[[Sizes, int], bool]

# How a role is treated when a save quantizes:
# - "linear" is a linear layer that `quantize=` quantizes.
# - "unscaled" is a linear layer that inference engines build without a scale. It is never saved
#   quantized, even if the model trains it in FP8.
# - "other" is anything else. `quantize=` leaves it alone, as the models' own releases do.
RoleKind = Literal["linear", "unscaled", "other"]

QKV = ("q", "k", "v")
QKVO = (*QKV, "o")
NORMED_QKVO = (*QKVO, "q_norm", "k_norm")
MLP = ("gate", "up", "down")
EXPERT_MLP = ("expert_gate", "expert_up", "expert_down")
SHARED_MLP = ("shared_gate", "shared_up", "shared_down")
MAMBA_INPUTS = ("mamba_z", "mamba_x", "mamba_b", "mamba_c", "mamba_dt")
MAMBA_CONVOLUTION = ("conv_x", "conv_b", "conv_c")


def _kind(kind: RoleKind, *roles: str) -> dict[str, RoleKind]:
    return dict.fromkeys(roles, kind)


# Every role that the built-in families and layouts use.
ROLE_KINDS: Mapping[str, RoleKind] = {
    # Outside the layers. "score" is a classification head.
    **_kind("other", "embedding", "final_norm", "head", "score"),
    # The norms before a layer's attention and its MLP, and in some families after them.
    **_kind("other", "attention_norm", "mlp_norm", "post_attention_norm", "post_mlp_norm"),
    # Attention. "q_gate" gates its output, and "sinks" has a learned softmax offset for each head.
    **_kind("linear", *QKVO, "q_gate"),
    **_kind("other", "q_norm", "k_norm", "sinks"),
    # Multi-head latent attention, whose "q_norm" lies between "q_down" and "q_up".
    **_kind("linear", "q_down", "q_up", "kv_down", "kv_up"),
    **_kind("other", "kv_norm"),
    # The indexer of DeepSeek's sparse attention.
    **_kind("linear", "index_q", "index_k"),
    **_kind("unscaled", "index_weights"),
    **_kind("other", "index_norm"),
    # Gated DeltaNet, a form of linear attention.
    **_kind("linear", "delta_q", "delta_k", "delta_v", "delta_z", "delta_out"),
    **_kind("unscaled", "delta_beta", "delta_alpha"),
    **_kind("other", "conv_q", "conv_k", "conv_v", "delta_decay", "delta_step", "delta_norm"),
    # Mamba-2, in which "mamba_decay" is `A_log`, "mamba_step" `dt_bias` and "mamba_skip" `D`.
    **_kind("linear", *MAMBA_INPUTS, "mamba_out"),
    **_kind("other", *MAMBA_CONVOLUTION, "mamba_decay", "mamba_step", "mamba_skip", "mamba_norm"),
    # The projections into and out of the narrower space in which some families' experts work.
    **_kind("linear", "latent_down", "latent_up"),
    # The dense MLP, the routed experts and the shared expert, whose gate is "shared_router".
    **_kind("linear", *MLP, *EXPERT_MLP, *SHARED_MLP),
    **_kind("unscaled", "router", "shared_router"),
    **_kind("other", "router_bias", "router_table"),
    # What a multi-token prediction (MTP) layer has in addition to a decoder layer's roles.
    **_kind("unscaled", "mtp_projection"),
    **_kind("other", "mtp_embedding_norm", "mtp_hidden_norm", "mtp_final_norm"),
    # An MTP layer's copies of the head and of the embedding, if any, under other names than usual.
    **_kind("other", "mtp_head", "mtp_embedding"),
    # A vision tower that layouts can shard, and the merger that follows it.
    **_kind("other", "tower_patches", "tower_attention_norm", "tower_mlp_norm", "tower_final_norm"),
    **_kind("other", *(f"tower_{role}" for role in (*QKVO, *MLP)), "merger_in", "merger_out"),
}


def always(sizes: Sizes, layer: int) -> bool:
    return True


def never(sizes: Sizes, layer: int) -> bool:
    return False


@dataclass(frozen=True)
class Weight:
    """A `Weight` gives the name, shape and arrangement with which a checkpoint stores one role.

        Weight("{block}self_attn.o_proj.{param}", lambda s: (s.hidden, s.heads * s.head_dim))

    Args:
        name: The stored tensor's name, with any of these placeholders:
            `{block}` is a layer's prefix, such as "model.layers.3.".
            `{base}` is the prefix of the language model's body, such as "model.".
            `{top}` and `{towers}` are the prefixes of its head and its towers, and often empty.
            `{layer}` and `{expert}` are the layer's and the expert's number.
            `{previous}` is one less than `{layer}`.
            `{second_pool}` is `{expert}` plus the number of experts.
            `{part}` is a part's number, if the tensor is stored in `parts`.
            `{param}` is "weight" or "bias".
            `{_bias}` is empty for the weight, and "_bias" for the bias.
        shape: A function from the model's sizes to the stored weight's shape. Give it as
            [out, in] and for one expert, even if the weight is `transposed` or `stacked`. A bias
            has one element for each row.
        take: A function that selects this role's rows, if the tensor holds several roles. It gets
            the sizes and the tensor as an `Expr`. `fused` writes it for you.
        stacked: Whether the tensor holds all of a layer's experts along an added first dimension.
        transposed: Whether the weight is stored as [in, out].
        either: Whether checkpoints exist in both orientations. The stored shapes then decide, and
            `transposed` applies only to a checkpoint that is saved without a source.
        otherwise: Another way to store the role. It is used for a checkpoint that has its name and
            lacks this one's.
        parts: A function of the sizes that returns the number of stored tensors among which its
            rows are divided, as `torch.chunk` divides them. `shape` is that of all together.
        in_mtp: The stored tensor's name in an MTP layer, if that is not `name`.
    """

    name: str
    shape: Callable[[Sizes], Shape]
    take: Callable[[Sizes, Expr], Expr] | None = None
    stacked: bool = False
    transposed: bool = False
    either: bool = False
    otherwise: "Weight | None" = None
    parts: Size | None = None
    in_mtp: str | None = None

    def alternatives(self) -> "list[Weight]":
        """Returns this way to store the role, followed by the others in order of preference."""
        return [self, *(self.otherwise.alternatives() if self.otherwise else ())]


class Prefixes(NamedTuple):
    """A `Prefixes` holds the values of `{base}`, `{top}` and `{towers}` for one checkpoint."""

    base: str
    top: str = ""
    towers: str = ""
    # The name of the list of layers, within `base`.
    layers: str = "layers"
    # A key of `config.json`. A new checkpoint gets these prefixes if its config has the key.
    key: str = ""


class Tower(NamedTuple):
    """A `Tower` is a part beside the language model, such as a vision encoder.

    Its tensors need no roles.
    """

    # The prefixes with which checkpoints store its tensors. New checkpoints use the last.
    prefixes: tuple[str, ...]
    # A key of `config.json` that is false for a model without this tower.
    switch: str | None = None
    # Where transformers' module names a tensor otherwise than the files do, the regular expressions
    # and replacements that give its stored name. They apply in turn, to what follows the prefix.
    # If they give `q_proj`, `k_proj` and `v_proj` one name with "qkv" in it, those are its thirds.
    renames: tuple[tuple[str, str], ...] = ()
    # Whether every model has it, unless `switch` says otherwise.
    required: bool = True


@dataclass(frozen=True)
class Family:
    """A `Family` says how the checkpoints of one `model_type` store a model.

    Make one with `derive`.

    Args:
        name: The `model_type` in `config.json`.
        stem: The start of the model's class names in transformers: "Llama" for LlamaForCausalLM.
        generator: The name of the class that generates text, if it is not `stem + "ForCausalLM"`.
        sizes: How to compute each of the model's sizes, by the size's name. With
            `{"heads": setting("n_head")}`, `s.heads` is the config's `n_head`.
        roles: How each role is stored, by the role's name.
        defaults: The settings that apply where `config.json` has none, as in the model's config
            class. For a built-in family they must name each optional setting that the model reads,
            such as `partial_rotary_factor`, since it is otherwise taken to have no effect. A key
            that is null in the file stays null, and its entry in `sizes` says what that means.
        constants: The settings that apply whatever `config.json` says, because the model's code
            fixes them. An example is `{"scoring_func": "sigmoid"}`.
        spellings: The keys under which `config.json` gives a setting, where they are not its usual
            name, as in `{"rms_norm_eps": ("norm_eps",)}`. The first that is present is read.
            `defaults` and `constants` have the usual names.
        derived: A function that is given the settings, and returns those that the model's config
            class computes from them, such as `rope_parameters` from older keys.
        prefixes: The `Prefixes` that checkpoints use, starting with those of the published ones.
            The default covers a model with a head, and a base model without one.
        towers: The parts beside the language model, by the name of their module in transformers.
        tied_by_text: Whether the text config can tie the head to the embedding although the outer
            config says otherwise.
        irregular: Whether only transformers can tell which modules it would load quantized, and
            under which names. That is so if it renames modules or the model has towers.
        fp8_stacks: Whether the model's own FP8 releases have stacks of experts. If not, an "fp8"
            save that cannot store the experts apart leaves them unquantized for transformers.
        mtp_block: The value of `{block}` for an MTP layer. In it, `{layer}` counts the MTP layers
            from 0, and `{beyond}` continues the count of the decoder's layers.
        mtp_copies: Whether an MTP layer that follows the decoder's has a copy of the embedding and
            of the head.
        mtp_like_last: Whether an MTP layer has the roles of the decoder's last layer. Otherwise
            `attention` and `routed` are asked, with numbers that continue the decoder's.
        norms: The roles of the norms that every layer has around its attention and its MLP.
        attention: A function of the sizes and a layer's number that returns the roles of that
            layer's attention.
        dense_mlp: A function like `attention` for the MLP of a layer without experts. Either may
            return no roles, and the layer then also lacks the norm before that part. MLPs and
            experts are ungated if the family has no role for their gate.
        beside_experts: A function of the sizes that returns the roles which an MoE layer has in
            addition to its router and routed experts, such as those of a shared expert.
        beside_layers: A function of the sizes that returns the roles which the model has outside
            its layers, in addition to its embedding, final norm and head.
        routed: A function of the sizes and a layer's number that tells whether it has experts.
        hashed: A function like `routed` that tells whether a layer looks up each token's experts in
            "router_table". It then has no "router_bias".
        windowed: A function like `routed` that tells whether a layer applies `sliding_window`.
        rotated: A function like `routed` that tells whether a layer applies RoPE.
        biased: A function of the sizes that returns the roles which have a bias.
        layer_sizes: A function of the sizes and a layer's number that returns the sizes in which
            that layer differs, such as `{"heads": 96}`. MTP layers are numbered on from the others.
        borrowed: A function like `attention` that returns the roles which a layer lacks because it
            reuses another tensor's result, as when its keys are also its values.
        centred: A function that tells whether the norm with a given role is zero-centered, so that
            the model computes with `1 + weight`.
        optional: Globs of the stored tensors that a complete model need not load.
        fp32: Globs of the stored tensors that stay in fp32 when a save casts the model.
        kinds: How a quantizing save treats each role: "linear" is quantized, "unscaled" is a linear
            layer that is never quantized, and "other" is left by `quantize=`. The default covers
            the built-in roles. A tensor whose role is not listed is judged by its name.
    """

    name: str
    stem: str
    generator: str | None = None
    sizes: Mapping[str, Size] = field(default_factory=dict)
    roles: Mapping[str, Weight] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)
    constants: Mapping[str, Any] = field(default_factory=dict)
    prefixes: tuple[Prefixes, ...] = (Prefixes("model."), Prefixes(""))
    towers: Mapping[str, Tower] = field(default_factory=dict)
    tied_by_text: bool = False
    irregular: bool = False
    mtp_block: str = "{base}layers.{beyond}."
    norms: tuple[str, ...] = ("attention_norm", "mlp_norm")
    attention: Callable[[Sizes, int], tuple[str, ...]] = lambda sizes, layer: QKVO
    beside_experts: Callable[[Sizes], tuple[str, ...]] = lambda sizes: ()
    routed: LayerTest = never
    windowed: LayerTest = never
    rotated: LayerTest = always
    biased: Callable[[Sizes], tuple[str, ...]] = lambda sizes: ()
    centred: Callable[[str], bool] = lambda role: False
    optional: tuple[str, ...] = ()
    fp32: tuple[str, ...] = ()
    kinds: Mapping[str, RoleKind] = field(default_factory=lambda: dict(ROLE_KINDS))
    _: KW_ONLY
    spellings: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    derived: Callable[[Config], Config] = lambda settings: {}
    fp8_stacks: bool = False
    mtp_copies: bool = True
    mtp_like_last: bool = True
    dense_mlp: Callable[[Sizes, int], tuple[str, ...]] = lambda sizes, layer: MLP
    beside_layers: Callable[[Sizes], tuple[str, ...]] = lambda sizes: ()
    hashed: LayerTest = never
    layer_sizes: Callable[[Sizes, int], Mapping[str, int]] | None = None
    borrowed: Callable[[Sizes, int], tuple[str, ...]] | None = None

    def mlp_roles(self, sizes: Sizes, layer: int) -> tuple[str, ...]:
        """Returns the roles of a layer's MLP, or of its mixture of experts."""
        if not self.routed(sizes, layer):
            return self.dense_mlp(sizes, layer)
        experts = (role for role in EXPERT_MLP if role in self.roles)
        beside = self.beside_experts(sizes)
        if self.hashed(sizes, layer):
            beside = ("router_table", *(role for role in beside if role != "router_bias"))
        return ("router", *experts, *beside)

    def layer_roles(self, sizes: Sizes, layer: int) -> tuple[str, ...]:
        """Returns all of a layer's roles."""
        attention, mlp = self.attention(sizes, layer), self.mlp_roles(sizes, layer)
        lacking = ["attention_norm"] * (not attention) + ["mlp_norm"] * (not mlp)
        return (*(role for role in self.norms if role not in lacking), *attention, *mlp)

    def derive(self, name: str, stem: str, **changes: Any) -> "Family":
        """Returns a new family that is like this one, except for `changes`.

            family("llama").derive("mine", "Mine", biased=lambda s: ("q", "k", "v"))

        Entries of `sizes`, `roles`, `defaults`, `constants` and `kinds` are added to this family's,
        and replace those with the same key. Any other field is replaced whole. `generator` is not
        inherited.
        """
        for merged in changes.keys() & {"sizes", "roles", "defaults", "constants", "kinds"}:
            changes[merged] = {**getattr(self, merged), **changes[merged]}
        changes.setdefault("generator", None)
        return replace(self, name=name, stem=stem, **changes)

    def settings(self, text: Config) -> dict[str, Any]:
        """Returns a language model's settings under their usual names, given its config."""
        stated = {key: value for key, value in text.items() if key not in self.spellings}
        for usual, keys in self.spellings.items():
            if present := [key for key in keys if key in text]:
                stated[usual] = text[present[0]]
        settings = {**self.defaults, **stated, **self.constants}
        return {**settings, **self.derived(settings)}


def fused(
    name: str,
    roles: tuple[str, ...],
    widths: Callable[[Sizes], Shape],
    *,
    groups: Size = lambda s: 1,
    columns: Callable[[Sizes], Shape] = lambda s: (s.hidden,),
    **options: Any,
) -> dict[str, Weight]:
    """Returns the `Weight` of each of several roles that share one stored tensor.

        roles=fused("{block}mlp.gate_up_proj.{param}", ("gate", "up"), lambda s: (s.ffn, s.ffn))

    Args:
        name: The stored tensor's name, as for `Weight`.
        roles: The roles, in the order of their rows.
        widths: A function that returns the total number of rows of each role.
        groups: A function that returns the number of equal groups in which the rows are
            interleaved. Each group has its share of every role in turn.
        columns: A function that returns the tensor's other dimensions.
        options: Further arguments of `Weight`.
    """

    def shape(sizes: Sizes) -> Shape:
        return (sum(widths(sizes)), *columns(sizes))

    def rows_of(index: int) -> Callable[[Sizes, Expr], Expr]:
        def take(sizes: Sizes, stored: Expr) -> Expr:
            count = groups(sizes)
            runs = [width // count for width in widths(sizes)]
            if count == 1:
                return stored.narrow(0, sum(runs[:index]), runs[index])
            grouped = stored.unflatten(0, (count, -1))
            return grouped.narrow(1, sum(runs[:index]), runs[index]).flatten(0, 1)

        return take

    return {role: Weight(name, shape, rows_of(i), **options) for i, role in enumerate(roles)}


def roles_if(**roles: tuple[str, ...]) -> Callable[[Sizes], tuple[str, ...]]:
    """Declares roles that depend on switches in the config: `roles_if(attention_bias=QKVO)`."""
    return lambda s: tuple(role for key in roles if s.config.get(key) for role in roles[key])


def by_layer(key: str, value: object, otherwise: LayerTest) -> LayerTest:
    """Returns a test of whether the config's list `key` has `value` for a layer.

    Older configs lack such lists and give a pattern, which `otherwise` evaluates.
    """

    def test(sizes: Sizes, layer: int) -> bool:
        listed = sizes.listed(key) or ()
        return listed[layer] == value if layer < len(listed) else otherwise(sizes, layer)

    return test


def sliding(otherwise: LayerTest) -> LayerTest:
    """Returns a test of whether `layer_types` gives a layer sliding-window attention."""
    return by_layer("layer_types", "sliding_attention", otherwise)
