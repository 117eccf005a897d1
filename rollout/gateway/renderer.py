"""vLLM's renderer, with prompts that go on from a session's tokens.

vLLM reads the messages. The service's codec then applies the model's template, as it does for a client's chat, and so
proves that no part of a message is left out.
"""

from __future__ import annotations

import asyncio
import re
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from vllm.renderers.chat_utils import parse_chat_messages
from vllm.renderers.hf import HfRenderer

from rollout.errors import InputError
from rollout.gateway.call import current
from rollout.gateway.errors import HttpError
from rollout.gateway.images import IMAGE_PARTS, ImageAccess
from rollout.gateway.prompts import PlacedPrompt, encode_prompt
from rollout.prompts.chat import Message
from rollout.prompts.codec import Codec
from rollout.prompts.turns import SYSTEM_ROLES

PLACEMENT = "rollout_placement"
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "thinking", "tool_reference")
_ALWAYS = ("tools", "add_generation_prompt", "continue_final_message")


class Renderer(HfRenderer):
    """vLLM's renderer, with prompts that go on from a session's tokens.

    `options` are the gateway's own keywords for the template, whose source is `template`.
    """

    def __init__(
        self,
        model_config: Any,
        tokenizer: Any,
        codec: Codec,
        template: str,
        options: Mapping[str, Any],
        access: ImageAccess,
    ) -> None:
        parallel = SimpleNamespace(_api_process_rank=0)
        super().__init__(SimpleNamespace(model_config=model_config, parallel_config=parallel), tokenizer)
        self._codec, self._template, self._options, self._access = codec, template, options, access
        self._has_developer = bool(re.search("[\"']developer[\"']", template))

    def read(self, messages: Sequence[Any], first: int = 0) -> list[Message]:
        """Plain messages from any API's, numbered from `first`. vLLM is never shown media, which it would fetch."""
        if all(map(_is_plain, messages)):
            return [{"role": each["role"], "content": each["content"]} for each in messages]
        messages, with_images = list(messages), {}
        for number, message in enumerate(messages, first):
            if not isinstance(content := message.get("content"), str | None):
                message["content"] = content = list(content)
            parts = content if isinstance(content, list) else []
            kinds = ["text" if isinstance(part, str) else part.get("type") for part in parts]
            if any(kind in IMAGE_PARTS for kind in kinds) and message["role"] in ("user", "tool"):
                with_images[number] = [self._read_part(part, number) for part in parts]
                messages[number - first] = message | {"content": ""}
            elif strangers := [kind for kind in kinds if kind not in _TEXT_PARTS]:
                raise _unread(number, strangers[0])
            if not isinstance(message.get("reasoning"), str | None):
                raise InputError(f"the reasoning of chat message {number} is no text")
            for name in ("audio", "function_call"):
                if message.get(name):
                    raise InputError(f"chat message {number} has `{name}`, which is not supported")
        chat = parse_chat_messages(messages, self.model_config, "string")[0]
        for number, parts in with_images.items():
            chat[number - first]["content"] = parts
        return [{key: value for key, value in each.items() if value is not None} for each in chat]

    def _without_developer(self, chat: list[Message]) -> list[Message]:
        """As in vLLM, one system message stands for them all, if the template does not know that role."""
        if self._has_developer or not any(each["role"] == "developer" for each in chat):
            return chat
        rules = [each["content"] for each in chat if each["role"] in SYSTEM_ROLES and each.get("content")]
        rest = [each for each in chat if each["role"] not in SYSTEM_ROLES]
        return [{"role": "system", "content": "\n\n".join(rules)}, *rest]

    def _read_part(self, part: Any, number: int) -> dict[str, Any]:
        part = {"type": "text", "text": part} if isinstance(part, str) else part
        if (kind := part.get("type")) not in IMAGE_PARTS:
            if kind not in _TEXT_PARTS or not isinstance(part.get("text"), str):
                raise _unread(number, kind)
            return {"type": "text", "text": part["text"]}
        what = f"the image of chat message {number}"
        return {"type": "image", "image": self._codec.images.read(lambda: self._access.read(part), what)}

    async def render_chat_async(self, conversations: Sequence[Any], params: Any, *_: Any, **__: Any) -> Any:
        given = params.chat_template_kwargs.items()
        wanted = {k: v for k, v in given if v is not None and (k in _ALWAYS or k in self._template)}
        wanted.pop("tokenize", None)
        options, call = {**self._options, **wanted}, current.get()
        chat: list[Message] = []

        def place() -> PlacedPrompt:
            given = conversations[0]
            whole = call.abridged.read(given, self.read) if call.abridged else self.read(given)
            chat.extend(self._without_developer(whole))
            if not chat:
                raise InputError("there is no message")
            if call.session:
                return call.session._place_chat(chat, options)
            return PlacedPrompt.fresh(self._codec.encode_chat(chat, options))

        may_have_images = bool(self._codec.model.vision) and not all(map(_is_plain, conversations[0]))
        return [chat], [await self._engine_input(place, may_have_images)]

    async def render_cmpl_async(self, prompts: Sequence[Any], params: Any, **_: Any) -> list[Any]:
        session, inputs = current.get().session, []
        for prompt in prompts:
            given = prompt["prompt_token_ids"] if "prompt_token_ids" in prompt else prompt["prompt"]

            def place(given: Any = given) -> PlacedPrompt:
                if session:
                    return session._place_completion(given, params.add_special_tokens)
                return PlacedPrompt.fresh(encode_prompt(self._codec, given, params.add_special_tokens))

            inputs.append(each := await self._engine_input(place))
            if isinstance(given, str):
                each["prompt"] = given
            elif params.needs_detokenization:
                each["prompt"] = self._codec.backend.decode(given, skip_special_tokens=False)
        return inputs

    async def _engine_input(self, place: Callable[[], PlacedPrompt], slow: bool = False) -> dict[str, Any]:
        """A large body or an image is read on a thread, so that other agents' tokens go on flowing."""
        call = current.get()
        placement = await asyncio.to_thread(place) if call.is_large or slow else place()
        count, most = len(placement.ids), self._codec.model.max_model_len
        if count >= most and not call.only_counts:
            # Agents look for these words, to know when to shorten their history.
            raise HttpError(
                400,
                f"prompt is too long: this model's maximum context length is {most} tokens, "
                f"and the prompt has {count}, which leaves no room for a reply",
                code="context_length_exceeded",
            )
        return {"type": "token", "prompt_token_ids": placement.ids, PLACEMENT: placement}


def _unread(number: int, kind: Any) -> InputError:
    return InputError(
        f"chat message {number} has a part of type {kind!r:.80}, and the service takes only text, "
        "and images from a user or a tool"
    )


def _is_plain(message: Any) -> bool:
    """Whether vLLM would leave it as it is. Its reader costs as much to set up as a template does to render."""
    extras = any(value for key, value in message.items() if key not in ("role", "content"))
    return message["role"] in ("user", "assistant") and isinstance(message.get("content"), str) and not extras
