"""The policy, its optimizer and its bridge: everything in GRPO that touches the weights."""

import warnings
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM

from rollout import RolloutClient, SyncReport, Trajectory
from trainer_bridge import Batch, TrainerBridge, micro_batches, padded_batch, token_logprobs, tree_batch

MAX_RATIO = 2.0
MAX_TOKENS = 32_768  # that the model computes at once

warnings.filterwarnings("ignore", "torch.distributed is disabled")  # dcp says so even with `no_dist`


def load_policy(name: str) -> Any:
    """Load the policy in fp32, since small updates vanish in bf16. The bridge casts to the engines' dtype."""
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def batch_maker(model: Any) -> Callable[..., Batch]:
    """A tree computes a group's prompt once. Recurrent layers cannot branch, so a hybrid model gets padding."""
    layers = getattr(model.config.get_text_config(), "layer_types", None) or ()
    return tree_batch if {*layers} <= {"full_attention", "sliding_attention"} else padded_batch


def take_groups(stream: Iterable[Any], count: int) -> list[Any]:
    """The next groups that have results, without their failed samples. A failure is no reward, and in no baseline."""
    groups = list(islice((group for group in stream if group.error is None), count))
    for group in groups:
        group[:] = [sample for sample in group if sample.finish_reason in ("stop", "length")]
    return groups


def score_groups(groups: list[Any], score: Callable[[Any], list[float]]) -> list[float]:
    """Give each group its rewards. Returns each sample's advantage, against its group's mean and spread."""
    advantages = []
    for group in groups:
        group.set_rewards(rewards := score(group))  # for the stream's metrics and its record
        values = torch.tensor(rewards)
        spread = values.std() if len(rewards) > 1 else 0.0  # the other samples may have failed
        advantages += ((values - values.mean()) / (spread + 1e-4)).tolist()
    return advantages


class Learner:
    """Trains the policy and syncs it to the service.

    With `group`, the model is sharded over it, and every rank makes each call with the same arguments.
    With `adapter`, it is a PEFT model, whose LoRA alone is synced under that name.
    """

    def __init__(
        self,
        client: RolloutClient | None,
        model: Any,
        lr: float,
        group: dist.ProcessGroup | None = None,
        adapter: str | None = None,
    ) -> None:
        self.model = model
        self.optimizer = torch.optim.AdamW(
            [p for p in model.parameters() if p.requires_grad], lr, weight_decay=0.0, fused=True
        )
        self.bridge = TrainerBridge(client, model, group=group, adapter=adapter)
        self.group, self.make = group, batch_maker(model)
        self.rank, self.ranks = (group.rank(), group.size()) if group else (0, 1)

    def update(
        self,
        samples: list[Trajectory],
        advantages: list[float],
        reference: list[list[float]] | None = None,
        kl_weight: float = 0.0,
    ) -> dict[str, float]:
        """One policy-gradient step. Each token is weighted by its own truncated importance ratio, which is
        what lets one sample hold tokens of several versions.

        `reference` has the logprobs that the KL term pulls towards.
        """
        # A rank takes neighbours, since they share their prompts.
        mine = slice(len(samples) * self.rank // self.ranks, len(samples) * (self.rank + 1) // self.ranks)
        device, tokens = self.model.device, sum(int(sample.as_array("loss_mask").sum()) for sample in samples)
        own_advantages, ratios, kls = torch.tensor(advantages[mine], device=device), [], []
        batches = micro_batches(samples[mine], MAX_TOKENS, self.make, group=self.group)
        for batch, indices in zip(batches, batches.indices, strict=True):
            batch = batch.to(device)
            with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
                logprobs = token_logprobs(self.model, batch)[batch.loss_mask]
            theirs = batch.untruncated_logprobs[batch.loss_mask]
            ratios.append(ratio := (logprobs.detach() - theirs).exp())
            if reference is not None:
                theirs = torch.tensor([value for i in indices for value in reference[mine][i]], device=device)
            kls.append(kl := logprobs.detach() - theirs)
            advantage = own_advantages[batch.trajectory_index[batch.loss_mask]] - kl_weight * kl
            objective = (ratio.clamp(max=MAX_RATIO) * advantage * logprobs).sum()
            (-objective * self.ranks / tokens).backward()  # FSDP averages the ranks' gradients
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return {
            "grad_norm": _whole(norm).item(),
            "kl": torch.cat(kls).mean().item(),
            "min_ratio": torch.cat(ratios).min().item(),
            "max_ratio": torch.cat(ratios).max().item(),
        }

    def free_memory(self) -> None:
        """Give back what the last step's activations took, for colocated engines."""
        torch.cuda.empty_cache()
        if self.ranks > 1:
            dist.barrier()

    def sync(self, step: int) -> SyncReport:
        return self.bridge.sync(step)

    def copy_weights(self) -> dict[str, torch.Tensor]:
        """The whole model, in the host memory of the first rank."""
        gathered = ((name, _whole(weight.detach())) for name, weight in self.model.named_parameters())
        return {name: weight.to("cpu", copy=True) for name, weight in gathered if self.rank == 0}

    def save(self, folder: Path) -> None:
        dcp.save(self._state(), checkpoint_id=folder, no_dist=self.ranks == 1)

    def load(self, folder: Path) -> None:
        state = self._state()
        dcp.load(state, checkpoint_id=folder, no_dist=self.ranks == 1)
        set_state_dict(
            self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )

    def export(self, folder: Path) -> None:
        self.bridge.snapshot(folder)

    def close(self) -> None:
        self.bridge.close()

    def _state(self) -> dict[str, Any]:
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer}


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
