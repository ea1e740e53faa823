"""An adapter for each request, against PEFT's own model."""

import asyncio
import functools
import json
import random
import shutil

import openai
import pytest
import torch

from samewise import LLM, AsyncLLM, BeamSearchParams, InputError, LoadError, LoRARequest, SamplingParams, _native
from samewise.compare.judge import judge
from samewise.server.properties import read_deployment
from tests.engine.test_same_bits import NO_SHORTCUTS, instruction_sets, random_requests
from tests.support.adapters import load_adapter, save_adapter
from tests.support.drafts import draft_at_random
from tests.support.engines import cache_bytes, inspect, is_empty
from tests.support.models import DISTINCT, FAMILIES, RELATIVES
from tests.support.requests import bits
from tests.support.runners import SHORTEST
from tests.support.weights import LONG_PROMPT, trained

pytestmark = pytest.mark.filterwarnings("ignore")

# A layer that shares a product with others, one of the feed-forward block, and the token embeddings.
LAYERS = {
    "t5": ("v", "wi", "embed_tokens"),
    "bart": ("v_proj", "fc1", "embed_tokens"),
    "gpt2": ("c_attn", "c_fc", "wte"),
    "llama": ("v_proj", "up_proj", "embed_tokens"),
    "phi3": ("qkv_proj", "gate_up_proj", "embed_tokens"),
    "gpt_neox": ("query_key_value", "dense_h_to_4h", "embed_in"),
    "opt": ("v_proj", "fc1", "embed_tokens"),
    "qwen3_moe": ("v_proj", "o_proj", "embed_tokens"),
    "t5gemma": ("v_proj", "up_proj", "embed_tokens"),
}


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    @functools.cache
    def make(family):
        value, wide, embedding = LAYERS.get(family) or LAYERS[RELATIVES[family][0]]
        wide = "wi_1" if family in ("mt5", "umt5") else wide
        configs = [
            {"target_modules": ["q_proj", "k_proj"] if family == "qwen3_moe" else "all-linear", "r": 16},
            {"target_modules": [value], "r": 1, "lora_alpha": 5},
            {"target_modules": [value, wide], "rank_pattern": {wide: 21}, "use_rslora": True},
            {"target_modules": [wide, embedding, "out_proj" if family == "t5gemma" else "lm_head"], "r": 19},
        ]
        folder = tmp_path_factory.mktemp("loras")
        return [save_adapter(tiny(family), folder / str(i), seed=i, **config) for i, config in enumerate(configs)]

    return make


def request_for(adapter, number=1):
    return LoRARequest(adapter.name.name, number, adapter.name)


@pytest.mark.parametrize(
    ("family", "backend"),
    [*((f, "cpu") for f in DISTINCT), *((f, b) for f in FAMILIES for b in ("torch", "transformers"))],
)
def test_four_adapters_and_the_base_in_one_batch_each_give_pefts_answer(tiny, adapters, family, backend):
    models, llm = [*adapters(family), tiny(family)], LLM(tiny(family).name, backend=backend)
    requests = [*map(request_for, adapters(family)), None]
    for search in ({}, {"num_beams": 3}):
        settings = {"max_new_tokens": 6, "eos_token_id": 2, **search}
        results = llm.generate([LONG_PROMPT] * 5, lora_request=requests, logprobs=0, **settings)
        for model, result in zip(models, results, strict=True):
            verdict = judge(model.reference(LONG_PROMPT, **settings), result.outputs)
            assert verdict.passes, (model.name, verdict)
        assert len({result.outputs[0].cumulative_logprob for result in results}) == 5
        assert [result.lora_request for result in results] == requests
    # The second time, each prompt stops for a step to leave its recurrent state.
    assert inspect(llm, lambda core: core.num_steps) <= 12 + 5 * (family == "qwen3_5_text")


@pytest.mark.parametrize(
    ("family", "quantization"), [*((f, None) for f in FAMILIES), ("t5", "int8"), ("llama", "int4")]
)
def test_a_requests_bits_do_not_depend_on_its_neighbours_adapters(tiny, adapters, monkeypatch, family, quantization):
    model, rng = tiny(family), random.Random(family)
    requests = list(random_requests(rng, model.theirs.config, 30))
    loras = rng.choices([None, *map(request_for, adapters(family))], k=40)
    # These need no logprobs, so they may be screened.
    requests += [(prompt, SamplingParams(max_tokens=20)) for prompt, _ in requests[:10]]
    with LLM(model.name, quantization=quantization, threads=1, enable_prefix_caching=False, **NO_SHORTCUTS) as plain:
        alone = [
            bits(plain.generate([p], s, lora_request=lora)[0]) for (p, s), lora in zip(requests, loras, strict=True)
        ]
    draft_at_random(monkeypatch, rng)
    hits = screened = drafted = 0
    for trial, name in enumerate(instruction_sets(5)):
        monkeypatch.setenv("SAMEWISE_ISA", name)
        options = {
            "threads": rng.choice([1, 2, 3]),
            "max_num_batched_tokens": rng.choice([7, 50, 512]),
            "max_step_seconds": SHORTEST if trial % 2 else None,
            "kv_cache_memory_bytes": cache_bytes(model, 40 if trial < 2 else 2000),
            "speculative_config": {"model": model.name} if trial % 3 == 1 else None,
        }
        with LLM(model.name, quantization=quantization, **options) as llm:
            for order in (rng.sample(range(30), 30), range(30, 33), range(33, 35), range(35, 40)):
                prompts, params = map(list, zip(*(requests[i] for i in order), strict=True))
                results = llm.generate(prompts, params, lora_request=[loras[i] for i in order])
                assert list(map(bits, results)) == [alone[i] for i in order], options
                hits += sum(result.num_cached_tokens for result in results)
            assert inspect(llm, is_empty)
            screened += inspect(llm, lambda core: core.runner.num_screened)
            drafted += llm.get_draft_stats().accepted_tokens
    assert hits > 0
    assert drafted > 0
    assert screened > 0 or quantization


def test_every_method_takes_an_adapter_by_request_or_by_name(tiny, adapters):
    adapter, template = adapters("llama")[0], "{{ messages[0].content }}"
    options = {"lora_modules": {"first": adapter.name}, "chat_template": template}
    llm, merged = LLM(tiny("llama").name, **options), LLM(tiny("llama").name, adapter=adapter.name, **options)
    chat = [{"role": "user", "content": "one fish"}]
    calls = [
        lambda llm, **lora: llm.chat(chat, max_tokens=8, **lora)[0].outputs[0].token_ids,
        lambda llm, **lora: [piece.outputs[0].token_ids for piece in llm.stream("one", max_tokens=8, **lora)],
        lambda llm, **lora: llm.beam_search("one", BeamSearchParams(2, 8), **lora)[0].sequences[0].tokens,
        lambda llm, **lora: round(llm.score("one", " two fish", **lora)[0].outputs[0].cumulative_logprob, 2),
    ]
    for call in calls:
        assert call(llm, lora_request="first") == call(llm, lora_request=request_for(adapter)) == call(merged)
        assert call(llm) != call(merged)

    async def generate():
        async with AsyncLLM(tiny("llama").name) as other:
            return await other.generate("one", max_tokens=8, lora_request=request_for(adapter))

    assert bits(asyncio.run(generate())[0]) == bits(llm.generate("one", max_tokens=8, lora_request="first")[0])


def test_the_path_and_its_files_tell_adapters_apart_and_not_the_id(tiny, adapters, tmp_path):
    llm, (first, second, *_) = LLM(tiny("llama").name), adapters("llama")

    def run(path):
        [result] = llm.generate([LONG_PROMPT], max_tokens=4, logprobs=0, lora_request=LoRARequest("same", 1, path))
        return bits(result), result.num_cached_tokens

    shutil.copytree(first.name, tmp_path / "lora")
    before, _ = run(tmp_path / "lora")
    assert run(tmp_path / "lora") == (before, 32)
    shutil.copytree(second.name, tmp_path / "lora", dirs_exist_ok=True)
    assert run(tmp_path / "lora") == run(second.name)
    assert run(second.name)[0] != before


@pytest.mark.parametrize("backend", ["cpu", "torch", "transformers"])
def test_an_adapter_outlasts_an_update_and_a_sleep(tiny, adapters, tmp_path, backend):
    adapter, newer = adapters("llama")[0], trained(tiny("llama"), tmp_path / "newer")
    llm = LLM(tiny("llama").name, backend=backend, lora_modules=[f"first={adapter.name}"])
    llm.sleep(level=2)
    llm.update_weights(newer.theirs.state_dict())
    llm.wake_up()
    [result] = llm.generate([LONG_PROMPT], max_new_tokens=8, lora_request="first")
    assert judge(load_adapter(newer, adapter.name).reference(LONG_PROMPT, max_new_tokens=8), result.outputs).passes


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"lora_bias": True}, "lora_bias"),
        ({"modules_to_save": ["ln_f"]}, "modules_to_save"),
        ({"trainable_token_indices": [3]}, "trainable tokens"),
        ({"bias": "all"}, "brings its own h.0"),
        ({"grow": 2}, "brings its own"),
        ({"target_modules": ["wpe"]}, "wpe, which are no linear layers"),
    ],
    ids=str,
)
def test_what_is_not_plain_lora_is_refused_with_the_way_to_merge_it(tiny, tmp_path, config, message):
    save_adapter(tiny("gpt2"), tmp_path, **{"target_modules": ["c_attn"], "save_embedding_layers": True, **config})
    with pytest.raises(LoadError, match=f"{message}.*option `adapter`"):
        tiny("gpt2").llm.generate("one", lora_request=LoRARequest("a", 1, tmp_path))
    assert LLM(tiny("gpt2").name, adapter=tmp_path).generate("one", max_tokens=1)


def test_a_mistake_is_refused_before_anything_runs(tiny, adapters, tmp_path):
    llm = LLM(tiny("llama").name, lora_modules={"french": adapters("llama")[0].name})
    for lora, error, message in [
        ("frensh", InputError, "Did you mean french"),
        (str(adapters("llama")[0].name), InputError, "must be a samewise.LoRARequest"),
        (["french"], InputError, "1 lora_requests for 2 prompts"),
        (LoRARequest("a", 1, tmp_path / "absent"), LoadError, "no folder"),
        (LoRARequest("a", 1, tiny("llama").name), LoadError, "no adapter_config.json"),
        (request_for(adapters("t5")[0]), LoadError, "model that it was trained on"),
        (request_for(adapters("qwen3")[0]), LoadError, "does not fit this model"),
    ]:
        with pytest.raises(error, match=message):
            llm.generate(["one", "two"], lora_request=lora)
    with pytest.raises(InputError, match="lora_path"):
        LoRARequest("a", 1)
    assert inspect(llm, lambda core: core.num_steps) == 0


def test_a_broken_adapter_fails_only_its_own_request(tiny, tmp_path):
    broken = save_adapter(tiny("llama"), tmp_path, target_modules=["q_proj"])
    with torch.no_grad():
        next(p for name, p in broken.theirs.named_parameters() if "lora_B" in name).fill_(torch.nan)
    broken.theirs.save_pretrained(tmp_path)
    llm, settings = tiny("llama").llm, {"max_tokens": 5, "logprobs": 0}
    with pytest.raises(RuntimeError, match="1 of 2") as failure:
        llm.generate(["one", "one"], lora_request=[request_for(broken), None], **settings)
    assert bits(failure.value.results[1]) == bits(llm.generate("one", **settings)[0])


def test_an_adapters_own_chat_template_is_named(tiny, adapters, tmp_path):
    folder = shutil.copytree(adapters("llama")[0].name, tmp_path / "lora")
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    for template, count in (("{{ messages }}", 0), ("{{ messages[0] }}", 1)):
        llm = LLM(tiny("llama").name, chat_template=template)
        [result] = llm.generate("one", max_tokens=1, lora_request=LoRARequest("a", 1, folder))
        assert sum("chat template of the adapter" in notice for notice in result.notices) == count


def test_a_client_names_what_is_served_in_every_dialect_and_no_path(serve, tiny, adapters):
    first, second, *_ = adapters("llama")
    modules = [f"first={first.name}", json.dumps({"name": "org/second", "path": str(second.name)})]
    served = serve("llama", lora_modules=modules)
    client = openai.OpenAI(base_url=f"{served.url}/v1", api_key="none", max_retries=0)
    assert [(card.id, card.parent) for card in client.models.list()] == [
        ("m", None),
        ("first", "m"),
        ("org/second", "m"),
    ]
    requests = {"m": None, "first": request_for(first), "org/second": request_for(second)}
    texts = {
        name: tiny("llama").llm.generate("one", max_tokens=9, lora_request=lora)[0].outputs[0].text
        for name, lora in requests.items()
    }
    assert len(set(texts.values())) == 3
    for name, text in texts.items():
        reply = client.completions.create(model=name, prompt="one", max_tokens=9, temperature=0)
        assert (reply.model, reply.choices[0].text) == (name, text)
    body = {"inputs": "one", "parameters": {"max_new_tokens": 9}}
    for reply in (
        served.call("/generate", {**body, "parameters": {"max_new_tokens": 9, "adapter_id": "first"}}),
        served.call("/invocations", body | {"adapters": "first"}),
        served.call("/invocations", body, adapter="first"),
        served.call("/predictions/first", body),
    ):
        assert reply.json["generated_text"] == texts["first"]
    each = served.call("/invocations", body | {"inputs": ["one"] * 2, "adapters": ["org/second", ""]}).json
    assert [answer["generated_text"] for answer in each] == [texts["org/second"], texts["m"]]
    for fields, status in [
        ({"model": str(first.name)}, 404),
        ({"adapter": str(first.name)}, 400),
        ({"lora_request": {"lora_path": str(first.name)}}, 400),
        ({"model": "first", "adapter": "org/second"}, 400),
    ]:
        assert served.call("/v1/completions", {"prompt": "one", **fields}).status == status
    assert str(first.name) not in served.call("/v1/models").text


def test_lmis_folder_of_adapters_is_served(tiny, adapters, tmp_path):
    shutil.copytree(adapters("llama")[0].name, tmp_path / "adapters" / "french")
    deployment = read_deployment(tmp_path, {"HF_MODEL_ID": str(tiny("llama").name)})
    assert deployment.options == {"lora_modules": {"french": str(tmp_path / "adapters" / "french")}}


def test_a_batch_file_names_adapters(run, tiny, adapters, tmp_path):
    adapter, source, target = adapters("llama")[0], tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    flags = "--lora-modules", f"first={adapter.name}", "--max-tokens", 9, "--overwrite"
    expected = [
        tiny("llama").llm.generate("one", max_tokens=9, lora_request=lora)[0].outputs[0].text
        for lora in (request_for(adapter), None)
    ]

    def answers(lines):
        source.write_text("\n".join(map(json.dumps, lines)))
        assert run("batch", tiny("llama").name, "-i", source, "-o", target, *flags)[0] == 0
        return list(map(json.loads, target.read_text().splitlines()))

    rows = answers([{"prompt": "one", "settings": {"lora_request": "first"}}, {"prompt": "one"}])
    assert [row["generated_text"] for row in rows] == expected
    bodies = [{"prompt": "one", "model": "first"}, {"prompt": "one"}]
    lines = answers({"custom_id": str(i), "url": "/v1/completions", "body": body} for i, body in enumerate(bodies))
    assert [line["response"]["body"]["choices"][0]["text"] for line in lines] == expected


def test_the_bindings_refuse_matrices_that_do_not_fit(tiny):
    down, up = torch.zeros(2, 5).numpy(), torch.zeros(7, 2).numpy()
    assert _native.LowRank(7, 5, True, [(0, down, up), (7, down, up)])
    for arguments in [(7, 4, False, [(0, down, up)]), (7, 5, False, [(1, down, up)]), (7, 5, False, [])]:
        with pytest.raises(ValueError, match="adapter"):
            _native.LowRank(*arguments)
