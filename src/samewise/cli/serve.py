import logging
import os
from pathlib import Path
from typing import Annotated, Any

import typer

import samewise
from samewise.cli.terminal import say
from samewise.server.config import ServerConfig
from samewise.settings.kinds import pop_options
from samewise.settings.options import SERVER_PREFIX_CACHE_TOKENS, SHARED_STEP_SECONDS


def serve(
    options: dict[str, Any],
    settings: dict[str, Any],
    model: Annotated[
        str | None,
        typer.Argument(
            metavar="MODEL",
            help="A hub id, a folder or a GGUF file. Without it: serving.properties, OPTION_* and HF_MODEL_ID.",
            show_default=False,
        ),
    ] = None,
    sagemaker: Annotated[
        bool, typer.Option("--sagemaker", help="Listen on 0.0.0.0:8080, and look for the model in /opt/ml/model.")
    ] = False,
) -> None:
    """Serve OpenAI, LMI and TGI clients. A Whisper serves OpenAI's transcriptions.

    It also takes a line written for vllm serve, with --model and --config FILE.

    Example: samewise serve google-t5/t5-small --task translation_en_to_de --port 8000
    """
    from samewise.server import http_server, properties

    folder = properties.SAGEMAKER_FOLDER if sagemaker else Path()
    if model is None:
        model, found, ignored = properties.read_deployment(folder, os.environ)
        options = found | options
        if ignored:
            say("note", f"These keys and files have no effect in samewise: {', '.join(ignored)}.")
    elif unread := properties.unread_beside(model, folder, os.environ):
        say("note", f"These have no effect, since MODEL is given: {', '.join(unread)}.")
    key = os.environ.get("SAMEWISE_API_KEY") or os.environ.get("VLLM_API_KEY")
    options = {**(properties.SAGEMAKER_OPTIONS if sagemaker else {}), **({"api_key": key} if key else {}), **options}
    config = pop_options(ServerConfig, options)
    options.setdefault("max_step_seconds", SHARED_STEP_SECONDS)  # Another client may come at any moment.
    options.setdefault("prefix_cache_tokens", SERVER_PREFIX_CACHE_TOKENS)  # A conversation comes back at each turn.

    log = logging.getLogger("samewise")
    log.setLevel(logging.INFO)
    with http_server.reserve_port(config) as listener, samewise.AsyncLLM(model, **options) as llm:
        log.handlers.clear()
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
        http_server.serve(llm, config, listener)
