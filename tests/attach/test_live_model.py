"""What `attach` does as its model changes, and with what it cannot run."""

import copy
import gc
import pickle
import weakref

import peft
import pytest
import torch
import transformers as hf

from samewise import GenerationError, InputError
from samewise.integrations.transformers import attach
from tests.support.callbacks import Ripple
from tests.support.engines import cache_bytes

CALL = {"input_ids": torch.tensor([[5, 6, 7], [9, 8, 7]]), "max_new_tokens": 8, "num_beams": 2}


def own_answer(model, **arguments):
    inner = next(each for each in model.modules() if isinstance(each, hf.GenerationMixin))
    return type(inner).generate(inner, **arguments or CALL).tolist()


def take_a_step(model):
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=3.0)
    model(input_ids=CALL["input_ids"], labels=CALL["input_ids"]).loss.backward()
    optimizer.step()


def swap_rows(model):
    """Through `data`, which no version counter sees, and with the same sum."""
    table = model.get_input_embeddings().weight.data
    table.copy_(table.flip(0))


@pytest.mark.parametrize("family", ["t5", "bart", "gpt2", "llama"])
def test_changed_weights_are_picked_up_and_unchanged_ones_kept(live, routes, family):
    model, answers = live(family), []
    with attach(model):
        for change in (take_a_step, swap_rows, lambda each: each.resize_token_embeddings(60, mean_resizing=False)):
            answers.append(model.generate(**CALL).tolist())
            engine = model.generate.live.engine()
            assert model.generate(**CALL).tolist() == answers[-1] == own_answer(model)
            assert model.generate.live.engine() is engine
            change(model)
        assert model.generate(**CALL).tolist() == own_answer(model)
    assert answers[0] != answers[1] != answers[2]
    assert routes == {"engine": 7}


@pytest.mark.parametrize("family", ["t5", "llama"])
@pytest.mark.parametrize("attaches_first", [False, True])
def test_a_peft_model_follows_its_adapters(live, routes, family, attaches_first):
    base, task = live(family), "SEQ_2_SEQ_LM" if family == "t5" else "CAUSAL_LM"
    config = peft.LoraConfig(task_type=task, target_modules="all-linear", init_lora_weights=False, lora_alpha=32)
    plain, answers = own_answer(base), []
    if attaches_first:
        attach(base)
    model = peft.get_peft_model(base, config).eval()
    model.add_adapter("other", copy.deepcopy(config))
    if not attaches_first:
        attach(model)
    for change in (take_a_step, lambda each: each.set_adapter("other"), lambda each: each.merge_adapter()):
        answers.append(model.generate(**CALL).tolist())
        assert answers[-1] == own_answer(model)
        with model.disable_adapter():
            assert model.generate(**CALL).tolist() == plain
        change(model)
    assert model.generate(**CALL).tolist() == answers[-1]
    assert len({str(each) for each in (plain, *answers)}) == 4
    assert routes == {"engine": 7}


def test_saving_copying_and_pickling_give_plain_models(live, tmp_path):
    model = live("t5")
    with attach(model):
        expected = model.generate(**CALL).tolist()
        model.save_pretrained(tmp_path)
        pickled = pickle.dumps(model)
        assert b"samewise" not in pickled
        for other in (copy.deepcopy(model), pickle.loads(pickled), type(model).from_pretrained(tmp_path)):
            assert other.generate.__self__ is other
            assert other.generate(**CALL).tolist() == expected


def test_detaching_restores_generate_and_frees_the_engine(live, routes):
    model = live("gpt2")
    outer = attach(model)
    with attach(model, threads=1):
        model.generate(**CALL)
        runner = weakref.ref(model.generate.live.engine()._engine.core.runner)
    gc.collect()
    assert runner() is None
    model.generate(CALL["input_ids"], hf.GenerationConfig(max_new_tokens=2))
    outer.detach()
    outer.detach()
    model.generate(**CALL)
    assert ("generate" in vars(model), routes) == (False, {"engine": 2})


def hooked(model):
    model.lm_head.register_forward_hook(lambda module, inputs, logits: -logits)
    return model


def with_foreign_layer(model):
    class Doubled(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model.model.layers[0].mlp.up_proj.__class__ = Doubled
    return model


def prompt_tuned(model):
    return peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)).eval()


def shortened(model):
    del model.model.layers[1]
    return model


def foreign(_):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    return hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model("phi", vocab_size=40, **sizes)).eval()


MASK = {"attention_mask": torch.tensor([[1, 1, 1], [1, 1, 0]])}


@pytest.mark.parametrize(
    ("change", "arguments", "reason"),
    [
        (None, {"output_attentions": True}, "the call has output_attentions"),
        (None, {"input_ids": None, "inputs_embeds": torch.ones(1, 2, 40)}, "the call has inputs_embeds"),
        (None, MASK, "padded on the right"),
        (None, {"max_new_tokens": 260, "num_beams": 1, "eos_token_id": list(range(300))}, "exceed the context"),
        (hooked, {}, "lm_head has a forward hook"),
        (with_foreign_layer, {}, "up_proj is a Doubled"),
        (prompt_tuned, {}, "prompt tuning"),
        (shortened, {"use_cache": False}, "lacks the tensors"),
        (foreign, {}, "no kernels for the model_type 'phi'"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_it_cannot_do_goes_to_transformers_with_one_warning(live, routes, caplog, change, arguments, reason):
    model = change(live("llama")) if change else live("llama")
    expected = model.generate(**CALL | arguments).tolist()
    with attach(model):
        assert [model.generate(**CALL | arguments).tolist() for _ in range(2)] == [expected] * 2
    [warning] = [record.getMessage() for record in caplog.records if record.name == "samewise"]
    assert reason in warning
    assert not routes


def test_a_model_that_is_not_on_the_cpu_goes_to_transformers(live, caplog):
    model = live("gpt2").to("meta")
    attach(model)
    with pytest.raises((RuntimeError, NotImplementedError), match=r"(?i)meta"):
        model.generate(**CALL)
    assert "the model is on meta" in caplog.text


def test_what_changes_the_arithmetic_is_said(live, caplog):
    model = live("llama").bfloat16().train()
    with attach(model):
        answer = model.generate(**CALL).tolist()
    assert answer == model.float().eval().generate(**CALL).tolist()
    assert "computes in float32" in caplog.text
    assert "no dropout" in caplog.text


def test_stop_strings_get_the_attachments_tokenizer(tiny, routes):
    model, arguments = tiny("gpt2"), CALL | {"stop_strings": list("etaonis"), "max_new_tokens": 30}
    expected = model.theirs.generate(**arguments, tokenizer=model.tokenizer).tolist()
    with attach(model.theirs, model.tokenizer):
        assert model.theirs.generate(**arguments).tolist() == expected
    assert routes == {"lockstep": 1}


def test_a_callback_that_raises_fails_its_call_alone(live):
    model = live("t5")
    with attach(model):
        with pytest.raises(ZeroDivisionError):
            model.generate(**CALL, logits_processor=[lambda ids, scores: 1 / 0])
        assert model.generate(**CALL).tolist() == own_answer(model)


def test_a_batch_in_lockstep_that_does_not_fit_fails_and_does_not_hang(tiny, live):
    model = live("llama")
    for options in ({"max_num_seqs": 2}, {"kv_cache_memory_bytes": cache_bytes(tiny("llama"), 6)}):
        with attach(model, **options):
            call = CALL | {"min_new_tokens": 40, "max_new_tokens": 40}
            assert model.generate(**call).tolist() == own_answer(model, **call)
            with pytest.raises(GenerationError, match="does not fit the cache all at once"):
                model.generate(**call, logits_processor=[Ripple()])


@pytest.mark.parametrize(
    ("options", "message"),
    [({"task": "summarization"}, "does not take task"), ({"thread": 1}, "Did you mean threads"), (None, "its .model")],
)
def test_a_mistake_is_refused_at_once(tiny, options, message):
    with pytest.raises(InputError, match=message):
        attach(tiny("t5").theirs if options else "t5-small", **options or {})


def with_lora(model, **config):
    task = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    config = {"target_modules": "all-linear", "init_lora_weights": False, "lora_alpha": 32, **config}
    return peft.get_peft_model(model, peft.LoraConfig(task_type=task, **config)).eval()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("family", "edit"),
    [
        ("bart", lambda model: setattr(model, "lm_head", torch.nn.Linear(*model.lm_head.weight.T.shape))),
        ("llama", lambda model: setattr(model.model.layers[1].mlp, "act_fn", torch.nn.ReLU())),
        ("llama", lambda model: setattr(model.model.layers[0].self_attn, "scaling", 0.9)),
        ("llama", lambda model: model.model.rotary_emb.inv_freq.div_(4)),
        ("llama", lambda model: model.config.rope_parameters.update(rope_theta=10.0)),
        ("llama", lambda model: with_lora(model, lora_bias=True)),
        ("t5", lambda model: with_lora(model, target_modules=["q", "shared"])),
    ],
)
def test_a_model_that_no_longer_computes_what_its_files_would_say_keeps_its_answer(live, routes, caplog, family, edit):
    model = live(family)
    with attach(model):
        model.generate(**CALL)
        edit(model)
        assert model.generate(**CALL).tolist() == own_answer(model)
    assert (routes, caplog.text.count("leaves generate to transformers")) == ({"engine": 1}, 1)


def test_merging_writes_to_no_layer_and_ignores_autocast(live, routes, caplog, monkeypatch):
    model, call = with_lora(live("llama")), CALL | {"return_dict_in_generate": True, "output_logits": True}
    expected, layers = model.generate(**call).logits, set(map(id, model.modules()))
    weights, merge = set(map(id, model.parameters())), peft.tuners.lora.Linear.merge

    def checked_merge(layer):
        assert id(layer) not in layers
        assert id(layer.base_layer.weight) not in weights
        merge(layer)

    monkeypatch.setattr(peft.tuners.lora.Linear, "merge", checked_merge)
    with attach(model):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            model.generate(**CALL)
        torch.testing.assert_close(model.generate(**call).logits, expected, atol=1e-3, rtol=1e-3)
    assert (routes, "under autocast" in caplog.text) == ({"engine": 1, "lockstep": 1}, True)


def test_a_merged_adapter_can_be_disabled(live, routes):
    plain, model = own_answer(live("llama")), with_lora(live("llama"))
    model.merge_adapter()
    with attach(model):
        assert model.generate(**CALL).tolist() != plain
        with model.disable_adapter():
            assert model.generate(**CALL).tolist() == plain
    assert routes == {"engine": 2}


def test_one_mask_for_all_rows_goes_to_transformers(live, routes):
    model, call = live("t5"), {**CALL, "num_beams": 1, "attention_mask": torch.tensor([[1, 1, 1]])}
    with attach(model):
        assert model.generate(**call).tolist() == own_answer(model, **call)
    assert not routes
