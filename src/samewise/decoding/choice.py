"""A choice among labels, as a trie of each label's own tokens. No step's cost depends on how many there are."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from typing import Self

import numpy as np
from numpy.typing import NDArray

from samewise.decoding.constraint import Constraint
from samewise.errors import InputError, Notice, brief
from samewise.tokenization import Tokenizer

Integers = NDArray[np.int32]

_NO_LABEL = -1
_LABELS_AT_ONCE = 1 << 14  # As Python's lists, the ids of all the labels would take gigabytes.


class TokenTrie:
    """Its nodes are numbered level by level from the root, 0, so a node's children are a range, in order of token."""

    def __init__(self, tokens: Integers, lengths: Integers, vocab_size: int, eos: Sequence[int]) -> None:
        """`tokens` holds the labels' tokens end to end."""
        self._vocab_size, self._eos = vocab_size, list(eos)
        starts = np.cumsum(lengths) - lengths
        self.last_nodes = np.zeros(len(lengths), np.int64)
        """For each label, the node at which it ends."""
        parents, edges, num_nodes = [np.full(1, -1, np.int32)], [np.full(1, -1, np.int32)], 1
        unfinished = np.arange(len(lengths))
        for depth in range(lengths.max()):
            unfinished = unfinished[lengths[unfinished] > depth]
            # Labels that have the same node so far and the same next token share a new node.
            pairs = self.last_nodes[unfinished] * vocab_size + tokens[starts[unfinished] + depth]
            level, places = np.unique(pairs, return_inverse=True)
            self.last_nodes[unfinished] = num_nodes + places
            parents.append((level // vocab_size).astype(np.int32))
            edges.append((level % vocab_size).astype(np.int32))
            num_nodes += len(level)
        self._tokens = np.concatenate(edges)
        self._first_child = np.concatenate(parents).searchsorted(np.arange(num_nodes + 1)).astype(np.int32)
        self.label_at = np.full(num_nodes, _NO_LABEL, np.int32)
        """For each node, the first label that ends there."""
        nodes, first_labels = np.unique(self.last_nodes, return_index=True)
        self.label_at[nodes] = first_labels
        self.mask = lru_cache(maxsize=64)(self._mask)  # The nodes near the root have the most children and visits.

    def child(self, node: int, token: int) -> int:
        first, end = self._first_child[node : node + 2]
        return int(first + self._tokens[first:end].searchsorted(np.int32(token)))

    def _mask(self, node: int) -> bytes:
        first, end = self._first_child[node : node + 2]
        allowed = np.zeros(self._vocab_size, bool)
        allowed[self._tokens[first:end]] = True
        allowed[self._eos] = self.label_at[node] != _NO_LABEL
        return np.packbits(allowed, bitorder="little").tobytes()


class Choice(Constraint):
    has_labels = True

    def __init__(self, labels: Sequence[str], trie: TokenTrie, node: int = 0) -> None:
        self._labels, self._trie, self._node = labels, trie, node

    def fork(self) -> Self:
        return type(self)(self._labels, self._trie, self._node)

    def mask(self) -> bytes:
        return self._trie.mask(self._node)

    def consume(self, token: int) -> None:
        self._node = self._trie.child(self._node, token)

    def label(self) -> str | None:
        index = self._trie.label_at[self._node]
        return None if index == _NO_LABEL else self._labels[index]


def compile_choice(
    labels: Sequence[str], tokenizer: Tokenizer, vocab_size: int, eos: Sequence[int], max_length: int
) -> Choice:
    tokens, lengths = _tokenize(labels, tokenizer)
    if (longest := lengths.max()) > max_length:
        label = brief(labels[int(lengths.argmax())])
        raise InputError(f"The choice {label} has {longest} tokens, and the context only {max_length}. Shorten it.")
    unknown = [] if tokenizer.unk_token_id is None else [tokenizer.unk_token_id]
    is_unusable = np.isin(tokens, [*eos, *unknown]) | (tokens >= vocab_size)
    if is_unusable.any():
        positions = np.flatnonzero(is_unusable)
        owners = np.cumsum(lengths).searchsorted(positions, "right")
        label, token = labels[int(owners[0])], int(tokens[positions[0]])
        raise InputError(_refusal(label, token, tokenizer, token in eos, len(np.unique(owners)) - 1))
    trie = TokenTrie(tokens, lengths, vocab_size, eos)
    choice = Choice(labels, trie)
    choice.notices = _notices_of_lookalikes(labels, trie)
    return choice


def _refusal(label: str, token: int, tokenizer: Tokenizer, is_eos: bool, num_others: int) -> str:
    parts = [] if is_eos else tokenizer.unknown_in(label)
    needed = brief(parts[0] if parts else tokenizer.token_text(token))
    reason = "whose token is an EOS here" if is_eos else "which this model's vocabulary cannot spell"
    others = f", and so with {num_others} more that cannot be given" if num_others else ""
    return f"The choice {brief(label)} needs {needed}, {reason}. Respell it or leave it out{others}."


def _tokenize(labels: Sequence[str], tokenizer: Tokenizer) -> tuple[Integers, Integers]:
    tokens, lengths = [], []
    for start in range(0, len(labels), _LABELS_AT_ONCE):
        ids = tokenizer.encode_target_batch(labels[start : start + _LABELS_AT_ONCE], add_special_tokens=False)
        tokens.append(np.fromiter(chain.from_iterable(ids), np.int32))
        lengths.append(np.fromiter(map(len, ids), np.int32))
    return np.concatenate(tokens), np.concatenate(lengths)


def _notices_of_lookalikes(labels: Sequence[str], trie: TokenTrie) -> list[Notice]:
    """A tokenizer that folds case or spaces can give two labels the same tokens."""
    kept = trie.label_at[trie.last_nodes]
    later = np.flatnonzero(kept != np.arange(len(labels))).tolist()
    lost = {labels[index]: labels[kept[index]] for index in later if labels[index] != labels[kept[index]]}
    if not lost:
        return []
    label, twin = next(iter(lost.items()))
    others = f" So it is with {len(lost) - 1} more." if len(lost) > 1 else ""
    text = f"The choice {brief(label)} is never given, since it has the same tokens as {brief(twin)}.{others}"
    return [Notice("no_effect", text)]
