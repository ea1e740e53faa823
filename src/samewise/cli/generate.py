import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

import samewise
from samewise.cli.terminal import read_stdin, say, write, write_json
from samewise.errors import GenerationError, InputError
from samewise.outputs import RequestOutput
from samewise.settings.fields import read_values
from samewise.settings.layers import values_of

if TYPE_CHECKING:
    from samewise.llm import LLM

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="A hub id, such as google-t5/t5-small, a folder or a GGUF file.", show_default=False
    ),
]


def generate(
    options: dict[str, Any],
    settings: dict[str, Any],
    model: Model,
    prompts: Annotated[
        list[str] | None,
        typer.Argument(metavar="PROMPT", help="Without any, each line of stdin is one.", show_default=False),
    ] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send each prompt as a user's message.")] = False,
    system: Annotated[str | None, typer.Option(help="The system message for --chat.", show_default=False)] = None,
    whole: Annotated[bool, typer.Option("--whole", help="Take all of stdin as one prompt.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print each whole output as a line of JSON.")] = False,
) -> None:
    """Generate text for each prompt.

    Example: samewise generate google-t5/t5-small "translate English to German: Thank you." --num-beams 4
    """
    read_values(settings)
    if system is not None and not chat:
        raise InputError("--system needs --chat.")
    prompts = None if prompts == ["-"] else prompts
    if whole and prompts:
        raise InputError("--whole reads stdin, but there are prompts on the command line. Give one or the other.")
    is_interactive = not prompts and not whole and bool(sys.stdin) and sys.stdin.isatty()
    texts = [] if is_interactive else prompts or _stdin_prompts(whole)
    with samewise.LLM(model, **options) as llm:
        session = _Session(llm, settings, chat=chat, system=system, as_json=as_json)
        if is_interactive:
            llm._processor.refuse_text()  # Now, and not after each line that is typed.
            session.converse()
            return
        try:
            session.answer(texts)
        except InputError as error:
            if prompts or whole or error.prompt_index is None:
                raise
            line = [number for number, text in enumerate(texts, 1) if text is not None][error.prompt_index]
            raise InputError(f"Line {line} of standard input: {error.reason}") from None


def _stdin_prompts(whole: bool) -> list[str | None]:
    """None stands for a blank line, whose answer is a blank line."""
    text = read_stdin()
    if not text.strip():
        raise InputError("There is no prompt. Give one after the model, or on standard input.")
    return [text] if whole else [line if line.strip() else None for line in text.split("\n")]


class _Session:
    def __init__(self, llm: "LLM", settings: dict[str, Any], *, chat: bool, system: str | None, as_json: bool) -> None:
        self._llm, self._settings, self._chat, self._as_json = llm, settings, chat, as_json
        self._history = [] if system is None else [{"role": "system", "content": system}]

    def converse(self) -> None:
        say("note", "Type a prompt and press Enter. Ctrl-D ends.")
        for line in sys.stdin:
            try:
                if text := line.strip() and line.removesuffix("\n"):
                    reply = self.answer([text])
                    self._history += [{"role": "user", "content": text}, {"role": "assistant", "content": reply}]
            except (InputError, GenerationError) as error:
                say.cache_clear()
                say("error", str(error))

    def answer(self, texts: Sequence[str | None]) -> str:
        """Prints the answers, and returns the first one's text."""
        prompts: list[Any] = [
            [*self._history, {"role": "user", "content": text}] if self._chat else text
            for text in texts
            if text is not None
        ]
        streams = len(texts) == 1 and sys.stdout.isatty() and not self._as_json
        if streams and values_of(self._llm.explain(chat=self._chat, **self._settings).settings).n == 1:
            return self._stream(prompts[0])
        try:
            results = (self._llm.chat if self._chat else self._llm.generate)(prompts, **self._settings)
        except GenerationError as error:
            if len(texts) > 1:
                self._print(texts, error.results)
            raise
        self._print(texts, results)
        return results[0].outputs[0].text

    def _stream(self, prompt: Any) -> str:
        pieces = []
        stream = self._llm.stream(prompt, **self._settings)
        try:
            for result in stream:
                pieces.append(result.outputs[0].text)
                write(pieces[-1])
        finally:
            write("\n")
        _report([result], as_json=False)
        return "".join(pieces)

    def _print(self, texts: Sequence[str | None], results: Sequence[RequestOutput | None]) -> None:
        remaining = iter(results)
        for text in texts:
            result = None if text is None else next(remaining)
            if self._as_json:
                write_json(result)
            else:
                write("\n".join(output.text for output in (result.outputs if result else ())) + "\n")
        outputs = [output for result in results if result for output in result.outputs]
        if not self._as_json and len(outputs) > 1 and any("\n" in output.text for output in outputs):
            say("hint", "Some answers span several lines. With --json, each prompt gets one line.")
        _report(list(filter(None, results)), as_json=self._as_json)


def _report(results: Sequence[RequestOutput], *, as_json: bool) -> None:
    limits = []
    for result in results:
        for notice in result.notices:
            say("note", notice)
        # A limit that was not asked for has a notice.
        if (limit := values_of(result.settings).max_tokens) and result.settings["max_tokens"].source == "request":
            limits += [limit for output in result.outputs if output.finish_reason == "length"]
    if results and not as_json:
        first = values_of(results[0].settings)
        if not first.detokenize or first.logprobs is not None or first.prompt_logprobs is not None:
            say("hint", "Token ids and logprobs are printed only with --json.")
        if first.do_sample and results[0].settings["seed"].source == "default":
            several = "--json shows each prompt's seed, and --seed fixes it."
            say("hint", f"--seed {first.seed} repeats this." if len(results) == 1 else several)
    if limits:
        what = "the text" if len(limits) == 1 else f"{len(limits)} texts"
        say("hint", f"The length limit cut {what} at {max(limits)} tokens. Raise it with --max-tokens.")
