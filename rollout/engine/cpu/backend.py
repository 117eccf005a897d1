"""The vLLM attention backend that both runners use. The computation itself is in `attention`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from vllm.v1.attention.backend import AttentionImpl, AttentionMetadataBuilder, AttentionType, MultipleOf
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

from . import attention
from .support import refuse


@dataclass
class TorchMetadata:
    """The attention metadata of one engine step, which all layers share."""

    starts: Tensor
    lengths: Tensor
    table: Tensor
    plans: dict[int | None, list[attention.AttentionGroup]] = field(default_factory=dict)  # by sliding window


class TorchMetadataBuilder(AttentionMetadataBuilder):
    """Builds a `TorchMetadata` from vLLM's common attention metadata."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)  # abstract in vLLM

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> TorchMetadata:
        batch = common_attn_metadata
        refuse({"attention that is not causal": batch.causal is not True})
        return TorchMetadata(
            batch.query_start_loc[: batch.num_reqs + 1], batch.seq_lens, batch.block_table_tensor
        )


class TorchAttention(AttentionImpl):
    """One layer's attention, computed with PyTorch."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        **options: Any,
    ) -> None:
        # `support` reads only the model's config, so check what the layer really asks for too.
        refuse(
            {
                "ALiBi": alibi_slopes is not None,
                "attention soft capping": bool(logits_soft_cap),
                "attention that is not causal": attn_type != AttentionType.DECODER,
                **{f"the attention option '{name}'": value is not None for name, value in options.items()},
            }
        )
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.sliding_window, self.kv_cache_dtype = float(scale), sliding_window, kv_cache_dtype

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        attention.write(kv_cache, key, value, slot_mapping)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: TorchMetadata | None,
        output: Tensor,
        **_quantisation_scales: None,
    ) -> Tensor:
        output.zero_()  # for padding, and for vLLM's dummy runs
        if step := attn_metadata:
            window = self.sliding_window
            if window not in step.plans:
                step.plans[window] = attention.plan(kv_cache, step.starts, step.lengths, step.table, window)
            attention.attend(query, kv_cache, step.plans[window], self.scale, output)
        return output


class TorchAttentionBackend(CPUAttentionBackend):
    """Tells vLLM to use `TorchAttention`, with any block size and head size."""

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(1)]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return []  # any

    @staticmethod
    def get_impl_cls() -> type[TorchAttention]:
        return TorchAttention

    @staticmethod
    def get_builder_cls() -> type[TorchMetadataBuilder]:
        return TorchMetadataBuilder
