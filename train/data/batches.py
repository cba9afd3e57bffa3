"""From sample numbers to this rank's micro-batches on its device, one step ahead."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from numpy.typing import NDArray
from torch import Tensor

from ...run.model.layout import Layout
from ...run.settings import Settings
from ...run.settings.padding import padded_seq_len, pads_documents
from ..model.kernels import Kernels
from .packing import document_bounds, pack

ReadSample = Callable[[int], NDArray[np.int64]]


class SampleSource(Protocol):
    """Gives samples by their index: a run's `Stream`, or one held-out set."""

    def sample(self, index: int) -> NDArray[np.int64]: ...

    @property
    def end_of_text(self) -> int: ...


@dataclass(frozen=True)
class MicroBatch:
    """The sequences of one forward pass, or this rank's context-parallel share of them."""

    tokens: Tensor
    labels: Tensor
    weights: Tensor
    """1, or 0 for padding. It broadcasts over the losses, whose shape is (tokens, sequences)."""
    visible: Callable[[], Tensor | None] = lambda: None
    """Which keys each query sees, where that is not simply causal. Large, so made when needed."""
    packing: PackedSeqParams | None = None
    """Transformer Engine's way to say the same."""
    is_padding: bool = False
    """Whether it only fills up a shrunken run's last round, and so has no weight."""

    def through(
        self, chunk: Callable[..., Tensor], process_output: Callable[..., Tensor]
    ) -> Tensor:
        """Runs it through a chunk. The last chunk makes its output with `process_output`."""
        return chunk(
            self.tokens,
            None,
            self.visible(),
            labels=self.labels,
            packed_seq_params=self.packing,
            output_processor=process_output,
        )


def context_positions(length: int, ranks: int, rank: int) -> Tensor:
    """Gives a context-parallel rank's positions, as Megatron's `get_batch_on_this_cp_rank` does.

    They are an early and a late piece of the sequence, so that causal attention costs all ranks
    alike.
    """
    if ranks == 1:
        return torch.arange(length)
    pieces = torch.arange(length).view(2 * ranks, -1)
    return torch.cat([pieces[rank], pieces[-1 - rank]])


class Batches:
    """The data loader. It reads this replica's part of each global batch in a background thread."""

    def __init__(
        self,
        settings: Settings,
        layout: Layout,
        kernels: Kernels,
        stream: SampleSource,
        device: torch.device,
    ) -> None:
        self.injected_delay = 0.0
        """The seconds that the `slow_data` fault adds to each batch."""
        self._train = settings.train
        self._layout = layout
        self._kernels = kernels
        self._pads_documents = pads_documents(settings, kernels)
        self._row_length = padded_seq_len(settings, kernels)
        self._stream = stream
        self._device = device
        self._replica = parallel_state.get_data_parallel_rank()
        stage = parallel_state.get_pipeline_model_parallel_rank()
        self._needs_text = stage in (0, layout.pipeline - 1) or settings.train.mask_documents
        shares = [
            context_positions(settings.train.seq_len, layout.context, rank).to(device)
            for rank in range(layout.context)
        ]
        self._queries = shares[parallel_state.get_context_parallel_rank()]
        self._keys = torch.cat(shares)
        self._thread = ThreadPoolExecutor(1, "data")
        self._ahead: dict[tuple[int, ...], Future[tuple[Tensor, Tensor]]] = {}

    def training(self, samples: Sequence[int], following: Sequence[int] = ()) -> list[MicroBatch]:
        """Gives this rank's part of a global batch, and starts to read the `following` one."""
        if self.injected_delay:
            time.sleep(self.injected_delay)
        host = (self._ahead.pop(tuple(samples), None) or self._read_ahead(samples)).result()
        self._ahead = {tuple(following): self._read_ahead(following)}
        return self._to_device(*host)

    def again(self, samples: Sequence[int]) -> list[MicroBatch]:
        """Gives this rank's part of a global batch, and keeps what has been read ahead."""
        return self._to_device(*self._read_ahead(samples).result())

    def any_samples(self, read: ReadSample, samples: range) -> list[MicroBatch]:
        """Gives this rank's part of other samples, padded to the run's first global batch."""
        return self._to_device(*self._read(read, samples, self._layout))

    def _read_ahead(self, samples: Sequence[int]) -> Future[tuple[Tensor, Tensor]]:
        layout = self._layout.for_batch(len(samples), self._train.micro_batch)
        return self._thread.submit(self._read, self._stream.sample, samples, layout)

    def _read(
        self, read: ReadSample, samples: Sequence[int], layout: Layout
    ) -> tuple[Tensor, Tensor]:
        """Gives tokens and weights on the host. The replicas take micro-batches round-robin."""
        shape = (layout.micro_batches, self._train.micro_batch)
        text = np.zeros((*shape, self._train.seq_len + 1), np.int64)
        weights = np.zeros(shape, np.float32)
        for micro, row in np.ndindex(shape):
            position = (micro * layout.data + self._replica) * shape[1] + row
            if position < len(samples):
                weights[micro, row] = 1
                if self._needs_text:
                    text[micro, row] = read(samples[position])
        return torch.from_numpy(text), torch.from_numpy(weights)

    def _upload(self, tensor: Tensor) -> Tensor:
        """Copies through pinned memory: a pageable copy waits for the GPU's queue to drain."""
        if self._device.type == "cpu":
            return tensor
        return tensor.pin_memory().to(self._device, non_blocking=True)

    def _to_device(self, host_text: Tensor, host_weights: Tensor) -> list[MicroBatch]:
        if self._pads_documents:
            return self._padded(host_text, host_weights)
        text, weights = self._upload(host_text), self._upload(host_weights)
        tokens, labels = text[..., self._queries], text[..., self._queries + 1]
        batch = [
            MicroBatch(tokens[index], labels[index], weights[index], is_padding=not real.any())
            for index, real in enumerate(host_weights.numpy())
        ]
        if self._kernels == "torch":
            masks = (self._visibility(sequences[:, :-1]) for sequences in text)
            return [replace(micro, visible=mask) for micro, mask in zip(batch, masks, strict=True)]
        if not self._train.mask_documents:
            return batch
        end_of_text = self._stream.end_of_text
        return [
            replace(micro, packing=self._packing(document_bounds(sequences[0], end_of_text)))
            for micro, sequences in zip(batch, host_text.numpy(), strict=True)
        ]

    def _padded(self, text: Tensor, weights: Tensor) -> list[MicroBatch]:
        """Gives micro-batches of padded documents. Many short ones make further micro-batches."""
        given = zip(text[:, 0].numpy(), weights[:, 0].tolist(), strict=True)
        rows = pack(
            [sequence if weight else None for sequence, weight in given],
            self._stream.end_of_text,
            self._row_length,
            self._layout.context,
            parallel_state.get_context_parallel_rank(),
            lambda count: self._takes_no_more_memory(count, len(text)),
        )
        return [
            MicroBatch(
                self._upload(torch.from_numpy(row.tokens[None])),
                self._upload(torch.from_numpy(row.labels[None])),
                self._upload(torch.from_numpy(row.weights[:, None])),
                packing=self._packing(row.bounds),
                is_padding=row.is_empty,
            )
            for row in rows
        ]

    def _takes_no_more_memory(self, count: int, usual: int) -> bool:
        """Whether so many micro-batches interleave in groups no larger than the usual ones."""
        new, old = (replace(self._layout, micro_batches=each) for each in (count, usual))
        return new.virtual_stages == 1 or new.interleave_group <= old.interleave_group

    def _visibility(self, tokens: Tensor) -> Callable[[], Tensor | None]:
        """Gives a function that builds the attention mask for torch's kernels."""

        def visible() -> Tensor | None:
            if self._layout.context == 1 and not self._train.mask_documents:
                return None
            earlier: Tensor = self._queries[:, None] >= self._keys
            if not self._train.mask_documents:
                return earlier
            ends = (tokens == self._stream.end_of_text).long()
            document = ends.cumsum(-1) - ends
            same: Tensor = document[:, self._queries, None] == document[:, None, self._keys]
            return (earlier & same).unsqueeze(1)

        return visible

    def _packing(self, host_bounds: NDArray[np.int32]) -> PackedSeqParams:
        """Gives the documents' bounds to Transformer Engine's attention."""
        bounds = self._upload(torch.from_numpy(host_bounds))
        # Padding counts as part of its document. Context parallelism wants both kinds of bounds.
        padded = bounds if self._pads_documents else None
        # A fixed maximum keeps cuDNN from building a graph for every length.
        return PackedSeqParams(
            qkv_format="thd",
            cu_seqlens_q=bounds,
            cu_seqlens_kv=bounds,
            cu_seqlens_q_padded=padded,
            cu_seqlens_kv_padded=padded,
            max_seqlen_q=self._row_length,
            max_seqlen_kv=self._row_length,
        )
