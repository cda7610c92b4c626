"""Everything about a request that is settled before a graph runs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tokenizers import Tokenizer

from mmexport.runtime.backends.memory import Array
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.manifest import Manifest
from mmexport.runtime.media import plan_image
from mmexport.runtime.media.planned import PlannedImage
from mmexport.runtime.messages import Turn
from mmexport.runtime.positions import grid_positions, sequential_positions
from mmexport.runtime.template import ChatTemplate


@dataclass(frozen=True)
class Prompt:
    token_ids: Array  # [rows]
    merge_index: Array  # [rows]: the media row that replaces each token, or -1
    positions: Array  # [axes, rows]
    images: Sequence[PlannedImage]

    def __len__(self) -> int:
        return len(self.token_ids)


class Prompter:
    def __init__(self, manifest: Manifest, tokenizer: Tokenizer) -> None:
        self._manifest = manifest
        self._template = ChatTemplate(manifest.prompt, tokenizer)

    def __call__(self, turns: Sequence[Turn]) -> Prompt:
        manifest = self._manifest
        parts = [part for turn in turns for part in turn.parts]
        images = [plan_image(manifest.image, part) for part in parts if not isinstance(part, str)]
        image_texts = [image.prompt_text(manifest.prompt.image_token) for image in images]
        token_ids = np.array(self._template.encode(turns, image_texts), np.int32)
        self._check_length(len(token_ids), bool(images))
        is_media = token_ids == manifest.prompt.image_token_id
        merge_index = np.where(is_media, np.cumsum(is_media) - 1, -1)
        if manifest.positions.rule == "grid":
            positions = grid_positions(is_media, [image.grid for image in images])
        else:
            positions = sequential_positions(len(token_ids))
        return Prompt(token_ids, merge_index, positions, images)

    def _check_length(self, length: int, has_images: bool) -> None:
        limit = self._manifest.limits.max_context
        if length < limit:
            return
        other_remedy = "lower --max-image-tokens" if has_images else "shorten the prompt"
        raise MMExportError(
            f"prompt has {length:,} tokens, this bundle holds {limit:,} with the answer: "
            f"rebuild with --max-context {1 << length.bit_length()} or {other_remedy}"
        )
