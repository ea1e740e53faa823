"""What the routes of one server share."""

import logging
from importlib.util import find_spec

from samewise.async_llm import AsyncLLM
from samewise.errors import AsleepError, ContextLengthError, GenerationError, InputError, brief
from samewise.frontend.model_spec import ModelSpec
from samewise.protocols.dialect import HttpError, ServedModel
from samewise.server.admission import Admission
from samewise.server.config import ServerConfig
from samewise.server.metrics import Metrics

_log = logging.getLogger("samewise.server")


class ServerState:
    def __init__(self, llm: AsyncLLM, config: ServerConfig) -> None:
        self.llm, self.config, info = llm, config, llm.model_info
        names = config.served_model_name or [info.name]
        adapters = list(self.spec.options.lora_modules or ())
        if twice := set(names).intersection(adapters):
            raise InputError(f"{brief(min(twice))} names both the model and an adapter. Rename one in --lora-modules.")
        self.takes_sound = bool(self.spec.dims.features)
        if self.takes_sound and not find_spec("av"):
            raise InputError('Serving a Whisper takes PyAV. Install the audio extra: pip install "samewise[audio]"')
        self.model = ServedModel(
            names,
            llm.get_tokenizer(),
            info.is_encoder_decoder,
            config.tgi_compat,
            config.output_formatter,
            config.max_n,
            adapters,
            llm._speech.model.tokens.first_timestamp if self.takes_sound else 0,
        )
        self.admission, self.metrics = Admission(config), Metrics(names[0])

    @property
    def stands_in_for_tgi(self) -> bool:
        return self.spec.options.defaults == "tgi"

    @property
    def spec(self) -> ModelSpec:
        return self.llm._spec

    def fault(self) -> str | None:
        """Why the engine takes no more requests."""
        try:
            self.llm.get_stats()
        except GenerationError as error:
            return str(error)
        return None

    def as_http_error(self, error: Exception) -> HttpError:
        if isinstance(error, HttpError):
            return error
        if reason := self.fault():
            return HttpError(503, reason)
        if isinstance(error, ContextLengthError):
            return HttpError(400, str(error), overflow=error)
        if isinstance(error, InputError):
            return HttpError(503 if isinstance(error, AsleepError) else 400, str(error))
        if isinstance(error, GenerationError) and error.__cause__ is None:
            return HttpError(422, str(error))
        _log.error("A request failed.", exc_info=error)
        return HttpError(500, "The server failed on this request. Its log has the cause.")
