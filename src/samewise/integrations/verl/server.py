"""The Ray actor that holds the engine. verl calls it for tokens, and its agents may call its OpenAI routes."""

import asyncio
import hashlib
import logging
import socket
from collections import Counter
from typing import Any

import ray
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.replica import RolloutMode, TokenOutput

from samewise.async_llm import AsyncLLM
from samewise.errors import InputError
from samewise.integrations.verl_config import engine_options
from samewise.server.config import ServerConfig
from samewise.server.http_server import HttpServer
from samewise.settings.fields import read_values


def server_name(replica_rank: int) -> str:
    return f"samewise_server_{replica_rank}"


class RolloutServer:
    def __init__(self, config: Any, model_config: Any, mode: Any, replica_rank: int) -> None:
        self._config, self._mode, self._rank = config, mode, replica_rank
        self._model = omega_conf_to_dataclass(model_config)
        options, notes = engine_options(config, self._model)
        for note in notes:
            logging.getLogger("samewise").warning("%s", note)
        self._llm = AsyncLLM(self._model.local_path, **options)
        self._global_steps: int | None = None
        self._staged: dict[str, Any] = {}
        self._asked: Counter[bytes] = Counter()
        self._tasks: set[asyncio.Task[None]] = set()
        self._gate, self._is_paused, self._rejects = asyncio.Condition(), False, False

    async def listen(self) -> str:
        host = ray.util.get_node_ip_address()
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        names = list(dict.fromkeys([self._model.path, self._model.local_path]))
        self._http = asyncio.create_task(HttpServer(self._llm, ServerConfig(served_model_name=names)).serve([listener]))
        return f"{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"

    async def generate(
        self, prompt_ids: list[int], sampling_params: dict[str, Any], request_id: str, **others: Any
    ) -> TokenOutput:
        if any(others.get(name) for name in ("image_data", "video_data", "audio_data")):
            raise InputError("samewise takes text only. Use another rollout for images, video or audio.")
        async with self._gate:
            await self._gate.wait_for(lambda: self._rejects or not self._is_paused)
        settings = self._settings(prompt_ids, sampling_params)
        answer = TokenOutput(token_ids=[], log_probs=[] if "logprobs" in settings else None, stop_reason="aborted")
        answer.extra_fields = {"global_steps": self._global_steps}
        if self._is_paused:
            return answer
        task = asyncio.create_task(self._fill(answer, prompt_ids, settings))
        self._tasks.add(task)
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
            self._tasks.remove(task)
        if not task.cancelled():
            task.result()
        return answer

    async def _fill(self, answer: TokenOutput, prompt_ids: list[int], settings: dict[str, Any]) -> None:
        """As the tokens come, since an aborted request keeps those that it has."""
        with await self._llm.submit({"prompt_token_ids": prompt_ids}, stream=True, **settings) as call:
            async for _, piece in call:
                if self._global_steps is not None:
                    answer.extra_fields["global_steps"] = piece.weights_version
                for output in piece.outputs:
                    answer.token_ids += output.token_ids
                    for token, entries in zip(output.token_ids, output.logprobs or (), strict=False):
                        answer.log_probs.append(entries[token].logprob)
        answer.stop_reason = "completed"

    def _settings(self, prompt_ids: list[int], given: dict[str, Any]) -> dict[str, Any]:
        config = self._config
        settings = {"repetition_penalty": config.repetition_penalty, "ignore_eos": config.ignore_eos}
        settings |= read_values(given | {"logprobs": 0 if given.get("logprobs") else None})
        if settings.get("n", 1) != 1 or "prompt_logprobs" in settings:
            raise InputError("samewise's verl rollout gives one sequence for each request, without prompt_logprobs.")
        context = min(config.max_model_len or 1 << 30, self._llm.model_info.max_model_len)
        # verl pads every prompt and response to their two lengths together.
        wanted = min(config.response_length, config.prompt_length + config.response_length - len(prompt_ids))
        settings["max_tokens"] = max(1, min(settings.get("max_tokens", wanted), context - len(prompt_ids)))
        if config.full_determinism:
            settings.setdefault("seed", self._next_seed(prompt_ids))
        return {"detokenize": "stop" in settings, **settings}

    def _next_seed(self, prompt_ids: list[int]) -> int:
        """A group is separate requests with one prompt. They differ, but not with what arrives between them."""
        key = hashlib.blake2b(repr((self._config.seed, self._rank, self._global_steps, prompt_ids)).encode()).digest()
        self._asked[key] += 1
        return int.from_bytes(key[:6]) + self._asked[key]

    async def begin_update(self) -> None:
        self._staged = {}

    async def stage_weights(self, arrays: dict[str, Any]) -> None:
        self._staged |= arrays

    async def finish_update(self, global_steps: int | None) -> None:
        staged, self._staged = self._staged, {}
        await self._llm.update_weights(staged, version=global_steps)
        if global_steps != self._global_steps:
            self._global_steps, self._asked = global_steps, Counter()

    async def sleep(self) -> None:
        """Only in hybrid mode do new weights follow every sleep."""
        if self._config.free_cache_engine and self._mode != RolloutMode.STANDALONE:
            await self._llm.sleep(2 if self._mode == RolloutMode.HYBRID else 1)

    async def wake_up(self, tags: list[str] | None = None) -> None:
        await self._llm.wake_up(tags)

    async def clear_kv_cache(self) -> None:
        self._llm.reset_prefix_cache()

    async def release_kv_cache(self) -> None:
        if self._config.free_cache_engine:
            await self._llm.sleep(1)

    async def resume_kv_cache(self) -> None:
        await self._llm.wake_up()

    async def abort_all_requests(self, reject_request: bool = False) -> dict[str, int]:
        tasks = list(self._tasks)
        for task in tasks:
            task.cancel()
        await self._set_gate(is_paused=True, rejects=reject_request)
        return {"aborted_count": len(tasks)}

    async def resume_generation(self) -> None:
        await self._set_gate(is_paused=False, rejects=False)

    async def _set_gate(self, *, is_paused: bool, rejects: bool) -> None:
        async with self._gate:
            self._is_paused, self._rejects = is_paused, rejects
            self._gate.notify_all()

    async def start_profile(self, **_: Any) -> None:
        """verl's profilers trace PyTorch. `samewise profile` is the one for this engine."""

    async def stop_profile(self) -> None:
        """There is nothing to stop."""
