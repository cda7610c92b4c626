"""The schema of `manifest.json`, which states every difference between families as data."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import ConfigDict, Field, NonNegativeInt, PositiveInt

from mmexport.runtime.bundle.adapters import AdapterSpec
from mmexport.runtime.bundle.components import Component, FileName, Quality
from mmexport.runtime.bundle.contract import BLOCK, Record, added_later
from mmexport.runtime.bundle.preprocessing import Kind, LanguageTag, MediaSpecs, Positions
from mmexport.runtime.enums import Precision, Scheme, Target
from mmexport.runtime.errors import MMExportError

FORMAT_VERSION = 2  # the newest that can be read


class PromptSpec(Record):
    templates: dict[str, str] = Field(min_length=1)  # by name
    default_template: str = "chat"
    variables: dict[str, str]  # bos_token and the like
    takes_strings: bool  # whether a template can render content that is not a list of parts
    placeholders: dict[Kind, str]
    video_template: str | None = added_later(None)  # the default where there is a video
    reasoning: tuple[str, str] | None = added_later(None)  # the tags around it


class Queries(Record):
    """Blocks of learned query tokens that end each prompt of a model that gives states."""

    counts: tuple[PositiveInt, ...] = Field(min_length=1)
    opener: str
    closer: str


class SamplingDefaults(Record):
    model_config = ConfigDict(allow_inf_nan=False)

    max_new_tokens: PositiveInt
    temperature: float = Field(ge=0)  # 0 is greedy
    top_k: int = Field(ge=0)  # 0 keeps every token
    top_p: float = Field(gt=0, le=1)
    repetition_penalty: float = Field(gt=0)
    end_token_ids: tuple[int, ...]
    seed: int | None = Field(default=None, ge=0)
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    min_p: Annotated[float, Field(ge=0, le=1)] = added_later(0)


class Limits(Record):
    max_context: PositiveInt
    max_batch: PositiveInt
    max_image_tokens: PositiveInt | None  # None if the model takes no images
    max_draft_tokens: int = added_later(0)  # 0 if the head scores only a sequence's last token
    max_adapters: int = added_later(0)  # that can be loaded together
    max_adapter_rank: int = added_later(0)


class SourceLimits(Record):
    """The source model's own settings, which a bundle's limits lower."""

    context: PositiveInt
    media: MediaSpecs


class Source(Record):
    model: str  # a folder or a hub id
    revision: str | None = None
    lora: str | None = None  # the first adapter that was merged in: a folder, or `ID@REVISION`
    later_loras: tuple[str, ...] = added_later(())

    @property
    def loras(self) -> tuple[str, ...]:
        return () if self.lora is None else (self.lora, *self.later_loras)

    def with_loras(self, loras: Sequence[str]) -> "Source":
        first = loras[0] if loras else None
        return self.model_copy(update={"lora": first, "later_loras": tuple(loras[1:])})


class Manifest(Record):
    format_version: PositiveInt = 1  # settled when it is written
    mmexport_version: str
    source: Source
    family: str
    precision: Precision
    limits: Limits
    ceilings: SourceLimits
    media: MediaSpecs
    prompt: PromptSpec
    positions: Positions
    sampling: SamplingDefaults
    tower: Component
    # Empty in a tower-only bundle. A second decoder runs media tokens, over the same KV cache.
    decoders: tuple[Component, ...] = Field(max_length=2)
    # The checkpoint's multi-token-prediction head: a small decoder, with a KV cache of its own.
    drafter: Component | None = added_later(None)
    adapters: AdapterSpec | None = added_later(None)  # if its graphs take them
    queries: Queries | None = None
    quality: Quality | None = None  # of a quantised bundle
    devices: tuple[NonNegativeInt, ...] = Field((0,), min_length=1)  # the default GPUs
    # The sizes of weights and engines, which an interrupted copy may truncate.
    file_sizes: dict[FileName, int]
    digests: dict[FileName, str]  # of every file but the manifest

    @property
    def writes_text(self) -> bool:
        return self.queries is None

    @property
    def gives_states(self) -> bool:
        return self.queries is not None and bool(self.decoders)

    @property
    def is_quantized(self) -> bool:
        return any(component.export.quantization for component in self.components)

    @property
    def decoder(self) -> Component:
        self.require_decoder()
        return self.decoders[0]

    @property
    def components(self) -> tuple[Component, ...]:
        return self.tower, *self.decoders, *filter(None, [self.drafter])

    @property
    def targets(self) -> list[Target]:
        """The targets that any component was lowered for, fastest first."""
        return [t for t in Target if any(t in component.targets for component in self.components)]

    @property
    def row_width(self) -> int:
        """The width of the tower's embeddings."""
        return int(self.tower.ports["media_rows"].shape[-1])

    @property
    def language_tag(self) -> LanguageTag | None:
        return self.media.audio.language_tag if self.media.audio else None

    def kernel_block(self, component: Component, scheme: Scheme) -> int:
        """How many activations share a scale in the CPU's kernel for quantised weights.

        Twice the usual block decodes an eighth faster. But it is less accurate on inputs that were
        not smoothed, and sums a pair of rows differently from a single row, so it is used only
        where a token's place in a run never varies.
        """
        is_alone = self.limits.max_batch == 1 and len(self.decoders) == 1
        is_faster = scheme == Scheme.W8A8 and "logits" in component.ports
        return 2 * BLOCK if is_alone and is_faster else BLOCK

    def require_decoder(self) -> None:
        if not self.decoders:
            raise MMExportError(
                "this bundle holds only a tower: use mmexport encode or mmexport.Tower, or build "
                "the checkpoint without --only"
            )

    def require_text(self) -> None:
        self.require_decoder()
        if not self.writes_text:
            raise MMExportError("this model gives hidden states and writes no text: use encode")

    def with_component(self, component: Component, **changes: object) -> "Manifest":
        """A copy in which `component`, with `changes`, replaces the component of its name."""
        changed = component.model_copy(update=changes)
        if self.drafter and self.drafter.name == changed.name:
            return self.model_copy(update={"drafter": changed})
        own = self.tower, *self.decoders
        tower, *decoders = (changed if c.name == changed.name else c for c in own)
        return self.model_copy(update={"tower": tower, "decoders": tuple(decoders)})
