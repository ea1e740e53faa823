from typing import Annotated, Any

import typer

from samewise.cli.generate import Model
from samewise.cli.terminal import say, write, write_json
from samewise.errors import InputError
from samewise.settings.export import TARGETS
from samewise.settings.fields import read_values
from samewise.settings.kinds import one_of
from samewise.settings.options import read_options


def explain(
    options: dict[str, Any],
    settings: dict[str, Any],
    model: Model,
    prompt: Annotated[
        str | None,
        typer.Option(
            help="Fit the lengths to this prompt. For a Whisper, the text before the speech.", show_default=False
        ),
    ] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Explain a chat request.")] = False,
    target: Annotated[
        str | None,
        typer.Option(
            "--for",
            metavar="SYSTEM",
            help=f"Print the same request, spelt out for one of {', '.join(TARGETS)}.",
            show_default=False,
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")] = False,
) -> None:
    """Show each setting, its source and what it overrode. Reads no weights.

    Example: samewise explain google-t5/t5-small --task summarization --max-tokens 60
    """
    from samewise.frontend.input_processor import InputProcessor
    from samewise.frontend.model_spec import ModelSpec

    read_values(settings, for_speech=True)
    if target is not None:
        one_of(*TARGETS).parse("--for", target)
    # --task is a setting for a Whisper, and for any other model an option.
    speech_task = options.get("task") if options.get("task") in ("transcribe", "translate") else None
    spec = ModelSpec(model, read_options(options | {"task": None} if speech_task else options))
    if spec.dims.features:
        from samewise.frontend.speech.processor import SpeechProcessor

        if chat or target:
            raise InputError(f"{spec.name} reads sound, and --chat and --for are only for text. Leave them out.")
        speech = SpeechProcessor(spec, InputProcessor(spec))
        explanation = speech.explain(prompt, None, settings | {"task": speech_task})
    else:
        spec = ModelSpec(model, read_options(options)) if speech_task else spec
        explanation = InputProcessor(spec).explain(prompt, None, settings, "chat" if chat else "text")
    if target is None and as_json:
        write_json(explanation)
    elif target is None:
        write(f"{explanation}\n")
    else:
        request, inexpressible = explanation.request_for(target)
        write_json(request, indent=None if as_json else 2)
        for notice in spec.defaults.notices:
            say("note", notice)
        for remark in inexpressible:
            say(f"not the same in {target}", remark)
