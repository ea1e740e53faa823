"""One engine in a process of its own. Each line on stdin runs the workload once, and gets a line of JSON back."""

import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Generate = Callable[[list[str]], list[list[int]]]
Options = dict[str, Any]

CONVERSIONS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "samewise-peers"


def hub_file(model: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(model, name))


def samewise(model: str, options: Options, dtype: str = "auto") -> Generate:
    from samewise import LLM

    llm = LLM(model, dtype=dtype)

    def generate(prompts: list[str]) -> list[list[int]]:
        llm.reset_prefix_cache()
        return [
            output.token_ids for result in llm.generate(prompts, use_tqdm=False, **options) for output in result.outputs
        ]

    return generate


def load_transformers(model: str, dtype: str = "float32") -> tuple[Any, Any]:
    from samewise.backends.transformers.loading import load_model, load_tokenizer

    network, tokenizer = load_model(model, None, dtype, "cpu"), load_tokenizer(model, None)
    tokenizer.padding_side = "right" if network.config.is_encoder_decoder else "left"
    return network, tokenizer


def transformers(model: str, options: Options, dtype: str = "float32", batch: str = "32") -> Generate:
    network, tokenizer = load_transformers(model, dtype)
    each, eos = options.get("num_return_sequences", 1), tokenizer.eos_token_id

    def generate(prompts: list[str]) -> list[list[int]]:
        # Sorted by length, so that little time goes on padding.
        queue = sorted(enumerate(prompts), key=lambda item: len(item[1]))
        numbered = []
        while queue:
            part, queue = queue[: int(batch)], queue[int(batch) :]
            inputs = tokenizer([prompt for _, prompt in part], padding=True, return_tensors="pt")
            skipped = 1 if network.config.is_encoder_decoder else inputs.input_ids.shape[1]
            for row, ids in enumerate(network.generate(**inputs, **options)[:, skipped:].tolist()):
                numbered.append((part[row // each][0], row, ids[: ids.index(eos) + 1] if eos in ids else ids))
        return [ids for _, _, ids in sorted(numbered)]

    return generate


def ct2(model: str, options: Options, dtype: str = "float32", workers: str = "1", batch: str = "32") -> Generate:
    # It imports these for its converters whenever they are installed, which would count against its memory.
    sys.modules.update(dict.fromkeys(("torch", "transformers")))
    import ctranslate2
    from tokenizers import Tokenizer

    folder = CONVERSIONS / model.replace("/", "--") / "ct2"
    if not folder.exists():
        converter = [sys.executable, "-m", "ctranslate2.converters.transformers"]
        subprocess.run([*converter, "--model", model, "--output_dir", folder, "--quantization", "float32"], check=True)
    tokenizer = Tokenizer.from_file(str(hub_file(model, "tokenizer.json")))
    has_encoder = json.loads(hub_file(model, "config.json").read_text()).get("is_encoder_decoder")
    settings = json.loads(hub_file(model, "generation_config.json").read_text()) | options
    threads = {"inter_threads": int(workers), "intra_threads": max(len(os.sched_getaffinity(0)) // int(workers), 1)}
    engine = (ctranslate2.Translator if has_encoder else ctranslate2.Generator)(
        str(folder), compute_type=dtype, **threads
    )

    names = {"num_beams": "beam_size", "num_return_sequences": "num_hypotheses", "temperature": "sampling_temperature"}
    names |= {name: name for name in ("length_penalty", "no_repeat_ngram_size", "repetition_penalty")}
    for bound in ("max", "min"):
        theirs = f"{bound}_decoding_length" if has_encoder else f"{bound}_length"
        names |= {f"{bound}_length": theirs, f"{bound}_new_tokens": theirs}
    search = {"beam_size": 1, "max_batch_size": int(batch), "return_end_token": True}
    search |= {theirs: settings[ours] for ours, theirs in names.items() if ours in settings}
    search["sampling_topk"] = settings.get("top_k", 50) if settings.get("do_sample") else 1
    forced = settings.get("forced_bos_token_id")

    def generate(prompts: list[str]) -> list[list[int]]:
        pieces = [encoding.tokens for encoding in tokenizer.encode_batch(prompts)]
        if not has_encoder:
            results = engine.generate_batch(pieces, include_prompt_in_result=False, **search)
            return [ids for result in results for ids in result.sequences_ids]
        found = [
            list(map(tokenizer.token_to_id, each))
            for result in engine.translate_batch(pieces, **search)
            for each in result.hypotheses
        ]
        return [ids if forced in (None, ids[0]) else [forced, *ids] for ids in found]

    return generate


ENGINES: dict[str, Callable[..., Generate]] = {"samewise": samewise, "transformers": transformers, "ct2": ct2}


def serve(engine: str, workload: Path) -> None:
    work = json.loads(workload.read_text())
    name, *variant = engine.split(":")
    generate = ENGINES[name](work["model"], work["options"], *variant)
    calls = [work["prompts"]] if work["together"] else [[prompt] for prompt in work["prompts"]]
    for _ in sys.stdin:
        start = time.perf_counter()
        outputs = [ids for prompts in calls for ids in generate(prompts)]
        seconds = time.perf_counter() - start
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(json.dumps({"seconds": seconds, "peak_mb": peak, "outputs": outputs}), flush=True)


if __name__ == "__main__":
    serve(sys.argv[1], Path(sys.argv[2]))
