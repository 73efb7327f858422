"""A tiny model whose tokens are single bytes, so that every character outside ASCII is split."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tiny import build


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def byte_model():
    return build("gpt2", {"vocab_size": 256, "n_positions": 1024})


def eager_patterns(model, ids):
    """[layers, heads, T, T] of ids [T], from the model's own attention."""
    return torch.cat(model(ids[None], output_attentions=True).attentions).detach()
