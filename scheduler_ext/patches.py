"""Every attribute of vLLM that the scheduler and its readers in the workers replace, each with its reason.

The engine's own are in `rollout.engine.vllm_patches`, and the CPU plugin's in `rollout.engine.cpu.patches`.
Nothing here imports vLLM until a patch is used.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any
from unittest import mock


class PatchError(RuntimeError):
    """The installed vLLM is not the one that a patch was written for."""


@dataclass(frozen=True)
class Patch:
    """One attribute that has no extension point, named as `module:name` or `module:Class.name`.

    `takes` has the parameters that the replacement relies on, without `self`. A last `...` stands for any others.
    It is None for an attribute that is not called. Each method checks this first, and takes an `instance` where
    only one object is to change.
    """

    target: str
    takes: str | None
    why: str

    def stock(self, instance: Any = None) -> Any:
        """What is there now."""
        try:
            found = getattr(self._owner(instance), self._name)
        except (ImportError, AttributeError) as error:
            raise PatchError(f"the installed version lacks {self.target}, needed {self.why}") from error
        if self.takes is not None:
            has = [name for name in inspect.signature(found).parameters if name != "self"]
            wanted = self.takes.replace(",", " ").split()
            if wanted[-1:] == ["..."]:
                wanted[-1:] = has[len(wanted) - 1 :]
            if has != wanted:
                raise PatchError(f"{self.target} takes ({', '.join(has)}), and its patch ({self.takes})")
        return found

    def apply(self, replacement: Any, instance: Any = None) -> None:
        """It is safe to repeat: only what vLLM has is checked, and not an earlier replacement."""
        setattr(self._checked_owner(instance), self._name, replacement)

    @contextlib.contextmanager
    def applied(self, replacement: Any, instance: Any = None) -> Iterator[None]:
        """Apply it until the block ends."""
        with mock.patch.object(self._checked_owner(instance), self._name, replacement):
            yield

    @property
    def _name(self) -> str:
        return self.target.replace(":", ".").rpartition(".")[2]

    def _owner(self, instance: Any) -> Any:
        if instance is not None:
            return instance
        return resolve_name(self.target.removesuffix(self._name).removesuffix("."))

    def _checked_owner(self, instance: Any) -> Any:
        if self not in _checked:
            self.stock(instance)
            _checked.add(self)
        return self._owner(instance)


_checked: set[Patch] = set()
_CORE, _WORKER = "vllm.v1.engine.core", "vllm.v1.worker.gpu"

# In the engine core.

SET_VERSION = Patch(
    f"{_CORE}:EngineCore.set_weight_version",
    "weight_version",
    "to keep older KV and image embeddings from requests that start under a new version",
)
SEND_FINAL = Patch(
    f"{_CORE}:EngineCoreProc._send_finish_outputs_to_client",
    "req_ids, client_index, finish_reason, error",
    "to give a receipt to the requests that the core ends by itself",
)
CREATE_COMPILER = Patch(
    "vllm.v1.structured_output.backend_xgrammar:XgrammarBackend._create_compiler",
    "tokenizer_info",
    "to keep control characters out of a schema's bounded strings",
)

# In the workers.

SAMPLE_TOKENS = Patch(
    f"{_WORKER}.model_runner:GPUModelRunner.sample_tokens",
    "...",
    "to tell the ledger what the model was fed",
)
PREPROCESS_STATE = Patch(
    f"{_WORKER}.model_states.mamba_hybrid:MambaHybridModelState.preprocess_state",
    "input_batch, ...",
    "to read a hybrid model's accepted counts before its states are moved, and in a drill to spoil them",
)
RUNNER_SAMPLE = Patch(
    f"{_WORKER}.model_runner:GPUModelRunner.sample",
    "hidden_states, input_batch, grammar_output",
    "to start and end a step's reading of the logits",
)
ADD_REQUEST = Patch(
    f"{_WORKER}.sample.sampler:Sampler.add_request",
    "req_idx, sampling_params",
    "to learn which requests want more than vLLM's logprobs",
)
APPLY_GRAMMAR = Patch(
    f"{_WORKER}.structured_outputs:StructuredOutputsWorker.apply_grammar_bitmask",
    "logits, ...",
    "to read the logits before they are masked",
)
SAMPLE = Patch(
    f"{_WORKER}.sample.sampler:Sampler.sample",
    "logits, ...",
    "to read the logits before and after truncation",
)
VERIFY_DRAFTS = Patch(
    f"{_WORKER}.spec_decode.rejection_sampler:RejectionSampler._verify_in_chunks",
    "logits, ...",
    "to read all of a speculative step's logits before any is truncated",
)
VERIFY_CHUNK = Patch(
    f"{_WORKER}.spec_decode.rejection_sampler:RejectionSampler._verify",
    "logits, ...",
    "to read which tokens a speculative step kept",
)

# Only in drills.

ATTACH_VERSION = Patch(f"{_CORE}:EngineCore._attach_weight_version", "outputs", "to stamp a token too early")
ROLL_BACK_GRAMMAR = Patch(
    "vllm.v1.structured_output.backend_xgrammar:XgrammarGrammar.rollback",
    "num_tokens",
    "to leave a grammar terminated after a rollback",
)
POSTPROCESS_STATE = Patch(
    f"{_WORKER}.model_states.mamba_hybrid:MambaHybridModelState.postprocess_state",
    "idx_mapping, ...",
    "to keep accepted counts by batch row",
)
