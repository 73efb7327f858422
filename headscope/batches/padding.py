"""Telling padding from text, in ids that come with no mask."""

from collections import Counter

import numpy as np
import torch
from torch import Tensor

from headscope.models.tokens import Vocabulary

_LONGEST_RUN = 2  # of a pad id in text, as where one document's EOS meets the next one's BOS


class PaddingCheck:
    """Refuses rows that look padded. One check follows a whole stream, and learns which pad ids its text holds.

    A pad id at a row's end is text if a run as long stands inside some row, as the EOS does in packed text. A BOS or
    EOS is also text if it does not even out the rows' lengths: where every row has it, or the lengths still differ.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._inside: Counter[int] = Counter()  # pad id -> its longest run between other tokens

    def __call__(self, rows: list[Tensor], first_row: int, prefix: str = "") -> None:
        # A tokenizer takes long to load, so for one row it is asked only if an end repeats.
        repeats = len(rows) > 1 or any(len(set(end.tolist())) == 1 for row in rows for end in (row[:2], row[-2:]))
        tokens = torch.cat(rows).numpy() if rows else ()
        for pad in [pad for pad in self._vocabulary.padding_ids(ask_tokenizer=repeats) if pad in tokens]:
            ends = [self._end_runs(row, pad) for row in rows]
            for side, runs in enumerate(zip(*ends, strict=True)):
                if any(runs) and max(runs) > self._longest_in_text(pad, side, runs, rows, prefix):
                    raise ValueError(
                        f"row {first_row + runs.index(max(runs))} looks padded (id {pad} at its "
                        f"{('start', 'end')[side]}), and padding scored as text gives wrong results; pass the ids "
                        f"with their {prefix}attention_mask, which is all ones if these tokens are real"
                    )

    def _end_runs(self, row: Tensor, pad: int) -> tuple[int, int]:
        """How many pad ids begin and end the row. Those between are noted."""
        (others,) = (row.numpy() != pad).nonzero()  # NumPy, since this runs for every row
        if len(others) in (0, row.numel()):
            return 0, 0
        if len(others) > 1:
            self._inside[pad] = max(self._inside[pad], int(np.diff(others).max()) - 1)
        return int(others[0]), len(row) - 1 - int(others[-1])

    def _longest_in_text(self, pad: int, side: int, runs: tuple[int, ...], rows: list[Tensor], prefix: str) -> int:
        """The longest run of this id that is not padding, at the start (side 0) or at the end of these rows."""
        vocabulary, longest = self._vocabulary, self._inside[pad]
        if vocabulary.is_boundary(pad):
            shared = min(runs) if len({len(row) for row in rows}) == 1 else max(runs)
            longest = max(longest, shared if side == 0 else min(shared, 1))  # a text ends only once
        elif prefix and side == 0 and pad == vocabulary.decoder_start:
            longest = max(longest, 1)
        return min(longest, _LONGEST_RUN)


def unpadded_labels(labels: Tensor, vocabulary: Vocabulary) -> Tensor:
    """One row of a decoder's labels without the padding at its ends: -100, or pad ids, as a tokenizer leaves them."""
    labelled = (labels != -100).nonzero()[:, 0].tolist()
    labels = labels[labelled[0] : labelled[-1] + 1] if labelled else labels[:0]
    pads = torch.tensor(list(vocabulary.padding_ids(ask_tokenizer=True)), dtype=torch.long)
    text = torch.isin(labels, pads, invert=True).nonzero()[:, 0].tolist()
    if not text:
        return labels[:1]
    start, stop = text[0], text[-1] + 1
    # Where the pad id is also the BOS or the EOS, the one beside the text is real.
    start -= start > 0 and int(labels[start - 1]) == vocabulary.bos
    stop += stop < len(labels) and vocabulary.is_boundary(int(labels[stop]))
    return labels[start:stop]
