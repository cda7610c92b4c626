"""Converting a tiktoken rank file to a `tokenizers` tokenizer that gives the same ids."""

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from mmexport.graphs.families.definition import BOUNDARY


def convert_rank_file(path: Path, split_pattern: str, added: Mapping[str, Any]) -> Tokenizer:
    """`added` is tokenizer_config.json's `added_tokens_decoder`. Raises ValueError."""
    alphabet = bytes_to_unicode()
    rows = (line.split() for line in path.read_bytes().splitlines() if line)
    ranks = {
        "".join(alphabet[byte] for byte in base64.b64decode(token, validate=True)): int(rank)
        for token, rank in rows
    }
    # tiktoken joins whichever neighbours make the lowest rank, so each split is a merge.
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    tokenizer = Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(BOUNDARY, "removed"),
            pre_tokenizers.Split(Regex(split_pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    for number in sorted(added, key=int):
        content, special = added[number]["content"], added[number].get("special", True)
        tokenizer.add_tokens([AddedToken(content, special=special, normalized=False)])
        if tokenizer.token_to_id(content) != int(number):
            raise ValueError(f"{content} is token {number}, but {path.name} has {len(ranks)} lines")
    return tokenizer
