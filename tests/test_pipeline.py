import itertools

import pytest

from samewise import InputError, pipeline
from tests.support.models import T5, edit_json

TEXTS = ["one fish", "the red fish is two"]


def test_a_task_takes_the_models_prefix_and_settings(real):
    translate = pipeline("translation_en_to_de", model=T5, device=-1, torch_dtype="float32", framework="pt")
    assert translate("The house is wonderful.") == [{"translation_text": "Das Haus ist wunderbar."}]
    text = "The ferry leaves at noon, and it returns before dark. " * 80
    summarize = pipeline("summarization", T5, min_length=5)
    ids = real(T5).tokenizer(f"summarize: {text}", truncation=True).input_ids
    task = {"length_penalty": 2.0, "no_repeat_ngram_size": 3, "num_beams": 4, "early_stopping": True}
    [expected] = real(T5).reference(ids, min_length=5, max_length=20, **task).outputs
    [found] = summarize(text, truncation=True, max_length=20, return_tensors=True)
    assert (len(ids), found) == (512, {"summary_token_ids": [0, *expected.token_ids]})
    with pytest.raises(InputError, match="Use translation_en_to_de, "):
        pipeline("translation_de_to_en", T5)


def test_a_text_a_list_and_an_iterator(tiny):
    model = tiny("bart")
    generate = pipeline("text2text-generation", model.theirs, tokenizer=model.tokenizer, max_new_tokens=20)
    expected = [
        {"generated_text": result.outputs[0].text} for result in model.llm.generate(TEXTS, num_beams=4, max_length=6)
    ]
    assert generate(TEXTS[0], max_length=6) == expected[:1]
    assert generate(TEXTS, max_length=6, batch_size=8) == expected
    assert list(itertools.islice(generate(itertools.cycle(TEXTS), max_length=6), 2)) == [[each] for each in expected]
    assert [len(each) for each in generate(TEXTS, num_return_sequences=3)] == [3, 3]
    assert generate([]) == []


def test_the_configs_prefix_applies(tiny, tmp_path):
    model = tiny("t5").copy(tmp_path)
    edit_json(model.name / "config.json", prefix="the red ")
    prefixed, plain = (
        pipeline("summarization", each.name, max_new_tokens=9, return_tensors=True) for each in (model, tiny("t5"))
    )
    assert prefixed("fish") == plain("the red fish") != plain("fish")


def test_the_defaults_that_a_trainer_saved_count_as_unset(tiny, tmp_path):
    saved = tiny("t5").copy(tmp_path, max_length=20, num_beams=1, suppress_tokens=[1])
    found = pipeline("text2text-generation", saved.name, return_tensors=True)("one fish")
    [expected] = saved.llm.generate("one fish", num_beams=4, max_tokens=256)[0].outputs
    assert found == [{"generated_token_ids": [0, *expected.token_ids]}]
    assert len(expected.token_ids) == 256


def test_text_generation(tiny):
    model, template = tiny("llama"), "{% for m in messages %}{{ m.content }} {% endfor %}"
    generate = pipeline(model=model.name, chat_template=template, max_new_tokens=6, allowed_token_ids=range(330, 345))
    greedy = {"max_tokens": 6, "allowed_token_ids": range(330, 345)}
    texts = [result.outputs[0].text for result in model.llm.generate(TEXTS, **greedy)]
    assert generate(TEXTS, do_sample=False) == [[{"generated_text": a + b}] for a, b in zip(TEXTS, texts, strict=True)]
    assert generate(TEXTS[0], do_sample=False, return_full_text=False) == [{"generated_text": texts[0]}]
    assert len({each["generated_text"] for each in generate(TEXTS[0], num_return_sequences=8, seed=0)}) > 1
    chat = [{"role": "user", "content": "one"}]
    reply = model.llm.chat(chat, chat_template=template, **greedy)[0].outputs[0].text
    [[*asked, answered]] = generate(chat, do_sample=False)[0].values()
    assert (asked, answered["role"], answered["content"].strip()) == (chat, "assistant", reply.strip())


def test_long_and_empty_prompts_of_a_decoder(tiny):
    generate = pipeline(model=tiny("gpt2").name, do_sample=False, return_tensors=True, max_new_tokens=2)

    def prompt_of(text, **keywords):
        return generate(text, min_new_tokens=2, **keywords)[0]["generated_token_ids"][:-2]

    ids = tiny("gpt2").tokenizer(text := "the red fish " * 200).input_ids
    assert prompt_of(text, truncation=True, max_length=8, max_new_tokens=2) == ids[:8]
    assert prompt_of(text, handle_long_generation="hole", tokenizer=generate.tokenizer) == ids[-254:]
    assert prompt_of("") == [tiny("gpt2").tokenizer.bos_token_id]


def test_what_it_cannot_do_is_refused_with_the_alternative(tiny):
    name = tiny("t5").name
    for call, words in [
        (lambda: pipeline("summarisation", name), "Did you mean summarization"),
        (lambda: pipeline("text-generation", name), "Use the task text2text-generation"),
        (lambda: pipeline("summarization", name, streamer=print), "Use LLM.stream"),
        (lambda: pipeline("summarization", name)("one", prefix_allowed_tokens_fn=[1]), "must be a function"),
        (lambda: pipeline("summarization", name)("one", max_lenght=3), "Did you mean max_length"),
        (lambda: pipeline("summarization", name)(["one", None]), "must be a text"),
        (lambda: pipeline("summarization", name, token="x"), "HF_TOKEN"),
    ]:
        with pytest.raises(InputError, match=words):
            call()
