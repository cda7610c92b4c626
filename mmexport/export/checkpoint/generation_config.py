"""Converts a checkpoint's generation config into a bundle's sampling defaults."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field, PositiveInt

from mmexport.export.checkpoint.reader import Checkpoint
from mmexport.graphs.definition import Json, given, parse
from mmexport.runtime.bundle.manifest import SamplingDefaults

DEFAULT_MAX_NEW_TOKENS = 1024
_Stop = Annotated[str, Field(min_length=1)]


class GenerationConfig(BaseModel):
    """The fields of generation_config.json, with transformers' defaults except for the length."""

    do_sample: bool = False
    temperature: float = Field(1, ge=0)
    top_k: int = Field(50, ge=0)
    top_p: float = Field(1, gt=0, le=1)
    min_p: float = Field(0, ge=0, le=1)
    repetition_penalty: float = Field(1, gt=0)
    max_new_tokens: PositiveInt = DEFAULT_MAX_NEW_TOKENS
    eos_token_id: int | list[int] | None = None
    stop_strings: _Stop | tuple[_Stop, ...] = ()
    # These would change the answer, and are not implemented.
    num_beams: Literal[1] = 1
    no_repeat_ngram_size: Literal[0] = 0
    encoder_no_repeat_ngram_size: Literal[0] = 0
    encoder_repetition_penalty: float = Field(1, ge=1, le=1)
    penalty_alpha: float = Field(0, le=0)
    dola_layers: None = None
    watermarking_config: None = None
    force_words_ids: tuple[()] = ()
    min_length: int = Field(0, le=1)
    min_new_tokens: Literal[0] = 0
    guidance_scale: float = Field(1, ge=1, le=1)
    bad_words_ids: tuple[()] = ()
    suppress_tokens: tuple[()] = ()
    begin_suppress_tokens: tuple[()] = ()
    sequence_bias: None = None
    forced_bos_token_id: None = None
    forced_eos_token_id: None = None
    exponential_decay_length_penalty: None = None


class UnusedFilters(BaseModel):
    """Sampling filters that are not implemented. They matter only if `do_sample` is set."""

    typical_p: float = Field(1, ge=1)
    epsilon_cutoff: float = Field(0, le=0)
    eta_cutoff: float = Field(0, le=0)
    top_h: None = None


def default_sampling(
    checkpoint: Checkpoint, defaults: Json, tokenizer_end: int | None
) -> SamplingDefaults:
    fields = checkpoint.json(file := "generation_config.json")
    text_config = given(checkpoint.config.get("text_config") or {})
    of_model = {**defaults, **text_config, **given(checkpoint.config)}
    if not fields:  # transformers then reads the settings from the model's config
        file, fields = "config.json", of_model
    if lacks_end := fields.get("eos_token_id") is None:
        fields = {**fields, "eos_token_id": of_model.get("eos_token_id")}
    config = parse(GenerationConfig, fields, file)
    if config.do_sample:
        parse(UnusedFilters, fields, file)
    end = config.eos_token_id
    ends = [end] if isinstance(end, int) else list(end or ())
    if lacks_end and tokenizer_end is not None and tokenizer_end not in ends:
        # A fine-tune may set its own end token only in the tokenizer.
        ends.append(tokenizer_end)
    stop = config.stop_strings
    return SamplingDefaults(
        max_new_tokens=config.max_new_tokens,
        temperature=config.temperature if config.do_sample else 0,
        top_k=config.top_k,
        top_p=config.top_p,
        min_p=config.min_p,
        repetition_penalty=config.repetition_penalty,
        end_token_ids=tuple(ends),
        stop=(stop,) if isinstance(stop, str) else stop,
    )
