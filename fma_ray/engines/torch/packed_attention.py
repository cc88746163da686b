"""Computes many sequences in one pass through a network, with no padding, from one KV cache.

The new tokens of all sequences are packed into a single row, each with its own position. Every
layer but attention treats tokens separately, and `transformers` lets us supply the attention.

Its own continuous batching works in the same way, but it owns its thread and its sampling. So it
could not be paused, or give each request its own seed, penalties and adapter.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from fma_ray.engines.torch.steps import (
    ATTENDED_TOKENS,
    Chunk,
    Job,
    Limits,
    Step,
    find_shared_prefix,
    plan_packed,
)

# The tests show for each of these that a packed step gives what `generate` does. Other networks may
# mix tokens outside their attention, or mask them in a way of their own. Those with latent
# attention expand their keys and values before they attend, so `KvCache` would outgrow its size.
BATCHED_MODEL_TYPES = frozenset(
    {
        *("cohere", "cohere2", "exaone4", "gemma", "gemma3_text", "glm4"),
        *("glm4_moe", "gpt2", "gpt_neox", "granite", "granitemoe", "llama", "ministral"),
        *("mistral", "mixtral", "olmo", "olmo2", "olmo3", "olmoe", "opt", "phi", "phi3", "qwen2"),
        *("qwen2_moe", "qwen3", "qwen3_moe", "smollm3", "starcoder2"),
    }
)
_ATTENTION_NAME = "fma_packed"
_FIRST_CAPACITY = 1024  # In tokens.
_FREE_PADDING = 64  # So many tokens of padding cost less than another call of the attention.

_Copy = tuple[torch.Tensor, torch.Tensor]  # Slots to read, and the slots that get their contents.


def can_pack(module: Any) -> bool:
    """Return whether a sequence gives the same result in a packed step as by itself."""
    config = module.config
    # These kinds of rotary embedding change with the longest sequence in a step.
    rope = str(getattr(config, "rope_parameters", ""))
    return (
        config.model_type in BATCHED_MODEL_TYPES
        and type(module).__module__.startswith("transformers.")  # It is not the model's own code.
        and config._attn_implementation == "sdpa"
        and not ("dynamic" in rope or "longrope" in rope)
    )


class KvCache:
    """Every layer's keys and values. Each token has a *slot*, which is its row in all of them.

    The cache grows as it is needed, up to `max_tokens`, and is freed when the last job leaves.
    """

    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._slots: dict[Job, torch.Tensor] = {}
        self._free_slots: list[int] = []
        self._capacity = 0
        self._tensors: dict[object, torch.Tensor] = {}

    @property
    def jobs(self) -> Iterable[Job]:
        return self._slots.keys()

    def slots_for(self, job: Job, length: int) -> torch.Tensor:
        """Return the slots of the job's first `length` tokens, and give it any that it lacks."""
        slots = self._slots.get(job, torch.empty(0, dtype=torch.long))
        if (lacking := length - len(slots)) > 0:
            if lacking > len(self._free_slots):
                self._grow(lacking - len(self._free_slots))
            added = torch.tensor(self._free_slots[: -lacking - 1 : -1])
            slots = self._slots[job] = torch.cat([slots, added])
            del self._free_slots[-lacking:]
        return slots[:length]

    def release(self, job: Job) -> None:
        if job in self._slots:
            self._free_slots += reversed(self._slots.pop(job).tolist())
        if not self._slots:
            self._free_slots, self._capacity, self._tensors = [], 0, {}

    def store(self, name: object, slots: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
        """Write one layer's keys or values, a row for each slot. Return its rows for all slots."""
        stored = self._tensors.get(name, states[:0])
        if len(stored) < self._capacity:
            grown = states.new_empty(self._capacity, *states.shape[1:])
            grown[: len(stored)] = stored
            stored = self._tensors[name] = grown
        return stored.index_copy_(0, slots, states)

    def _grow(self, tokens: int) -> None:
        needed = self._capacity + tokens
        capacity = max(needed, min(self._max_tokens, max(2 * self._capacity, _FIRST_CAPACITY)))
        self._free_slots[:0] = reversed(range(self._capacity, capacity))  # The lowest go first.
        self._capacity = capacity


@dataclass(kw_only=True)
class _Group:
    """Neighbours in the packed row that have equally many new tokens, and attend in one call."""

    columns: slice  # Their place in the packed row.
    slots: torch.Tensor  # A row for each sequence. A shorter one repeats its first slot as padding.
    positions: torch.Tensor  # Those of the new tokens, with a row for each sequence.
    is_padded: bool
    _masks: dict[int | None, torch.Tensor | None] = field(default_factory=dict)

    def mask(self, window: int | None) -> torch.Tensor | None:
        """Return the slots that each new token sees, or None if attention needs no mask."""
        if window not in self._masks:
            length = self.slots.shape[1]
            is_plain = not self.is_padded and self.positions.shape[1] in (1, length)
            if is_plain and length <= (window or length):
                self._masks[window] = None
            else:
                cached = torch.arange(length, device=self.slots.device)
                newest = self.positions[:, None, :, None]
                self._masks[window] = (cached <= newest) & (cached > newest - (window or length))
        return self._masks[window]

    def gather(self, stored: torch.Tensor) -> torch.Tensor:
        """Return the sequences' keys or values, as (sequence, head, token, dimension)."""
        rows = stored.index_select(0, self.slots.flatten())
        return torch.unflatten(rows, 0, self.slots.shape).transpose(1, 2)


@dataclass(frozen=True, kw_only=True)
class _PackedStep:
    """What each layer's attention needs to know about a step."""

    cache: KvCache
    windows: Sequence[int | None]  # Each layer's sliding window.
    new_slots: torch.Tensor
    copies: Sequence[_Copy]  # In order, because one may read what an earlier one has written.
    groups: Sequence[_Group]

    def store(self, name: object, states: torch.Tensor) -> torch.Tensor:
        """Add a layer's new keys or values to the cache, and return all of them, by slot."""
        stored = self.cache.store(name, self.new_slots, states[0].transpose(0, 1))
        for sources, targets in self.copies:
            stored[targets] = stored[sources]
        return stored


class PackedDecoder:
    """Gives the logits of many choices in each step. It takes over the attention of `module`."""

    def __init__(self, module: Any, limits: Limits) -> None:
        self._limits = limits
        self._cache = KvCache(limits.cache_tokens)
        layers = transformers.DynamicCache(config=module.config).layers
        self._windows = [getattr(layer, "sliding_window", None) for layer in layers]
        transformers.AttentionInterface.register(_ATTENTION_NAME, _attend)
        module.set_attn_implementation(_ATTENTION_NAME)

    def plan(self, jobs: Sequence[Any]) -> Step[Any]:
        return plan_packed(jobs, self._limits)

    def release(self, job: Job) -> None:
        self._cache.release(job)

    def logits(self, module: Any, chunks: Sequence[Chunk[Any]]) -> dict[Job, torch.Tensor]:
        """Compute the chunks, and return the next token's logits for each job that they finish."""
        device = module.device
        chunks, copies = self._copy_shared_prefixes(chunks, device)
        chunks.sort(key=lambda chunk: (chunk.size, -chunk.end))
        slots = {chunk.job: self._cache.slots_for(chunk.job, chunk.end) for chunk in chunks}
        positions = torch.cat([torch.arange(chunk.start, chunk.end) for chunk in chunks]).to(device)
        new_slots = torch.cat([slots[chunk.job][chunk.start :] for chunk in chunks]).to(device)
        ends = accumulate(chunk.size for chunk in chunks)
        last = {each.job: end - 1 for each, end in zip(chunks, ends, strict=True) if each.is_last}
        output = module(
            input_ids=torch.tensor([[t for chunk in chunks for t in chunk.tokens]], device=device),
            position_ids=positions[None],
            use_cache=False,
            logits_to_keep=torch.tensor(list(last.values()), dtype=torch.long, device=device),
            packed_step=_PackedStep(
                cache=self._cache,
                windows=self._windows,
                new_slots=new_slots,
                copies=copies,
                groups=_groups(chunks, slots, positions),
            ),
        )
        return dict(zip(last, output.logits[0], strict=True))

    def _copy_shared_prefixes(
        self, chunks: Sequence[Chunk[Any]], device: torch.device
    ) -> tuple[list[Chunk[Any]], list[_Copy]]:
        """Return what is left of the chunks, if all that another job has is copied from that."""
        cached = {job: job.computed for job in self._cache.jobs}
        rest, copies = [], []
        for chunk in chunks:
            source, end = find_shared_prefix(chunk, cached)
            if end > chunk.start:
                sources = self._cache.slots_for(source, end)[chunk.start :]
                targets = self._cache.slots_for(chunk.job, end)[chunk.start :]
                copies.append((sources.to(device), targets.to(device)))
            rest.append(Chunk(chunk.job, end, chunk.end))
            cached[chunk.job] = chunk.end  # Each layer stores the step's tokens before it copies.
        return rest, copies


def _groups(
    chunks: Sequence[Chunk[Any]], slots: Mapping[Job, torch.Tensor], positions: torch.Tensor
) -> list[_Group]:
    """Divide sorted chunks into groups, in which padding at most doubles a sequence's length."""
    lists = [[chunks[0]]]
    for chunk in chunks[1:]:
        longest = lists[-1][0]
        is_full = (len(lists[-1]) + 1) * longest.end > ATTENDED_TOKENS
        if is_full or chunk.size != longest.size or longest.end > 2 * chunk.end + _FREE_PADDING:
            lists.append([])
        lists[-1].append(chunk)
    groups, start = [], 0
    for members in lists:
        columns = slice(start, start + len(members) * members[0].size)
        start = columns.stop
        rows = pad_sequence([slots[each.job] for each in members], True, padding_value=-1)
        # A masked NaN would still spread, so the padding is no other sequence's slot.
        rows = torch.where(rows < 0, rows[:, :1], rows)
        group = _Group(
            columns=columns,
            slots=rows.to(positions.device),
            positions=positions[columns].view(len(members), -1),
            is_padded=members[0].end != members[-1].end,
        )
        groups.append(group)
    return groups


def _attend(
    layer: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    packed_step: _PackedStep,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Store one layer's new keys and values, and have each token attend to its own sequence.

    The three tensors are (1, head, token, dimension). The result is (1, token, head, dimension).
    """
    number = layer.layer_idx
    keys = packed_step.store((number, "keys"), key)
    values = packed_step.store((number, "values"), value)
    outputs = []
    for group in packed_step.groups:
        queries = query[0, :, group.columns].unflatten(1, group.positions.shape).transpose(0, 1)
        mask = group.mask(packed_step.windows[number])
        output, _ = sdpa_attention_forward(
            layer, queries, group.gather(keys), group.gather(values), mask, **options
        )
        outputs.append(output.flatten(0, 1))
    return torch.cat(outputs)[None], None
