"""A tokenizer of single characters that fits the tiny models' vocabulary, and plain answers to compare with."""

import tokenizers
import torch
import transformers

_CHARACTERS = "\n" + "".join(chr(code) for code in range(32, 127) if chr(code) not in "`|")


def letter_tokenizer(template=None):
    """`template`, such as "<s> $A </s>", adds special tokens."""
    vocabulary = {token: index for index, token in enumerate(["<pad>", "<s>", "</s>", *_CHARACTERS])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.decoder = tokenizers.decoders.Fuse()
    if template:
        specials = [("<s>", 1), ("</s>", 2)]
        backend.post_processor = tokenizers.processors.TemplateProcessing(template, special_tokens=specials)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )


@torch.no_grad()
def answer_log_probabilities(model, prompt, answer):
    """[answer, vocabulary], from the model's own forward on this one sequence."""
    output = model(torch.tensor([[*prompt, *answer]]))
    return getattr(output, "logits", output)[0, len(prompt) - 1 : -1].log_softmax(1)


def greedy(model, prompt, count):
    """With no cache."""
    written = []
    for _ in range(count):
        written.append(int(answer_log_probabilities(model, [*prompt, *written], [0]).argmax()))
    return written
