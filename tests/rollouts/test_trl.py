"""Through the real GRPOTrainer."""

import copy
import json
from unittest.mock import patch

import numpy as np
import peft
import pytest
import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from samewise import LLM, InputError
from samewise.backends import machine
from samewise.integrations.policy import plain_weights
from samewise.integrations.trl import make_rollout_func, rollout_func
from tests.support.tools import Script, chat_model
from tests.support.weights import FILTERING

pytestmark = pytest.mark.filterwarnings("ignore")

PROMPTS = ["one fish", "two fish", "the red", "yes and no"]


def share_of_low_ids(completion_ids, **_):
    return [np.mean([token < 100 for token in ids]) for ids in completion_ids]


def make_trainer(model, folder, func=rollout_func, peft_config=None, prompts=PROMPTS, **changes):
    settings = {
        "per_device_train_batch_size": 16,
        "num_generations": 8,
        "max_completion_length": 10,
        "logging_steps": 1,
    }
    settings |= {"save_strategy": "no", "report_to": "none", "use_cpu": True, "bf16": False, "disable_tqdm": True}
    tokenizer = copy.deepcopy(model.tokenizer)
    tokenizer.pad_token, tokenizer.chat_template = (
        tokenizer.eos_token,
        "{% for m in messages %}{{ m.content }}!{% endfor %}",
    )
    return GRPOTrainer(
        copy.deepcopy(model.theirs),
        share_of_low_ids,
        GRPOConfig(str(folder), **settings | changes),
        Dataset.from_dict({"prompt": prompts}),
        processing_class=tokenizer,
        peft_config=peft_config,
        rollout_func=func,
    )


def errors_against(trainer, rollouts):
    trainer.model.eval()
    for prompt, completion, logprobs in zip(
        *map(rollouts.get, ("prompt_ids", "completion_ids", "logprobs")), strict=True
    ):
        with torch.no_grad():
            logits = trainer.model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
        own = (logits / trainer.temperature).log_softmax(-1)[range(len(completion)), completion]
        yield from (own - torch.tensor(logprobs)).abs().tolist()
    trainer.model.train()


@pytest.mark.parametrize(
    ("family", "adapter"),
    [
        ("llama", None),
        ("llama", {"target_modules": "all-linear", "use_dora": True, "modules_to_save": ["lm_head"]}),
        ("gpt2", {"target_modules": ["c_attn"], "modules_to_save": ["lm_head"]}),
    ],
    ids=str,
)
def test_each_step_samples_from_the_weights_just_trained_and_the_reward_rises(tiny, tmp_path, family, adapter):
    errors = []

    def checked(prompts, trainer):
        rollouts = rollout_func(prompts, trainer)
        errors.extend(errors_against(trainer, rollouts))
        return rollouts

    config = adapter and peft.LoraConfig(task_type="CAUSAL_LM", **adapter)
    trainer = make_trainer(tiny(family), tmp_path, checked, config, max_steps=25, learning_rate=0.02, temperature=0.9)
    trainer.train()
    rewards = [log["reward"] for log in trainer.state.log_history if "reward" in log]
    assert np.mean(rewards[-5:]) > np.mean(rewards[:5]) + 0.15
    assert max(errors) < 1e-3
    assert np.mean(errors) < 1e-4


def test_with_tools_every_turn_has_exact_ids_and_logprobs_and_reuses_the_last(tiny, tmp_path, monkeypatch):
    def add(a: int, b: int) -> int:
        """Adds.

        Args:
            a: One number.
            b: The other.
        """
        sums.append(a + b)
        return a + b

    def recorded(llm, prompts, *arguments, **keywords):
        # A random model would never make a call, so it is told to, and half of the samples make a second one.
        is_first = not any(
            model.tokenizer.decode(each["prompt_token_ids"]).count("<tool_response>") for each in prompts
        )
        script.says(*([call] * 2 if is_first else [f"{call} "] if len(prompts) > 1 else []))
        turns.append(generate(llm, prompts, *arguments, **keywords))
        return turns[-1]

    def checked_loss(network, inputs, *arguments, **keywords):
        for row, mask in enumerate(inputs["completion_mask"] * inputs["tool_mask"]):
            prompt = inputs["prompt_ids"][row][inputs["prompt_mask"][row] == 1]
            ids = torch.cat([prompt, inputs["completion_ids"][row]])
            with torch.no_grad():
                own = (
                    network(ids[None])
                    .logits[0, len(prompt) - 1 : -1]
                    .log_softmax(-1)
                    .gather(1, ids[len(prompt) :, None])
                )
            errors.extend((own[:, 0] - inputs["sampling_per_token_logps"][row])[mask == 1].abs().tolist())
        return compute_loss(network, inputs, *arguments, **keywords)

    model, script, generate = chat_model(tiny, tmp_path / "model", "qwen3", "llama"), Script(monkeypatch), LLM.generate
    call = f"<tool_call>\n{json.dumps({'name': 'add', 'arguments': {'a': 2, 'b': 3}})}\n</tool_call>"
    sums, turns, errors = [], [], []
    monkeypatch.setattr(LLM, "generate", recorded)
    model.tokenizer.pad_token = model.tokenizer.eos_token
    settings = {"per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 260, "max_steps": 3}
    settings |= {"save_strategy": "no", "report_to": "none", "use_cpu": True, "bf16": False, "disable_tqdm": True}
    trainer = GRPOTrainer(
        copy.deepcopy(model.theirs),
        share_of_low_ids,
        GRPOConfig(str(tmp_path), learning_rate=0.02, **settings),
        Dataset.from_dict({"prompt": [[{"role": "user", "content": text}] for text in PROMPTS]}),
        processing_class=model.tokenizer,
        tools=[add],
        rollout_func=make_rollout_func(enable_speculation=False, kv_cache_memory_bytes=1 << 24),
    )
    compute_loss, trainer.compute_loss = trainer.compute_loss, checked_loss
    monkeypatch.setattr(machine, "IDLE_BYTES", 0)
    trainer.train()
    assert len(turns) == 9
    assert sums == [5] * 18
    assert not torch.equal(trainer.model.lm_head.weight, model.theirs.lm_head.weight)
    assert len(errors) > 1000
    assert max(errors) < 1e-3
    for before, turn in ((turns[step + i], turns[step + i + 1]) for step in (0, 3, 6) for i in (0, 1)):
        said = [result.prompt_token_ids + output.token_ids for result in before for output in result.outputs]
        for result in turn:
            [length] = {len(ids) for ids in said if result.prompt_token_ids[: len(ids)] == ids}
            assert result.num_cached_tokens >= length - 16


def test_each_entry_rank_and_call_has_its_own_draws_and_no_file_touches_them(tiny, tmp_path):
    prompts = [[{"role": "user", "content": text}] for text in ("one", "one", "one", "two", "one")]
    plain, filtering = (
        make_trainer(model, tmp_path) for model in (tiny("llama"), tiny("llama").copy(tmp_path, **FILTERING))
    )
    first = rollout_func(prompts, plain)
    assert filtering.model.generation_config.top_k == 2
    assert rollout_func(prompts, filtering) == first
    assert first["prompt_ids"] == plain._tokenize_prompts(prompts)[0]
    again = rollout_func(prompts, plain)
    with patch.object(type(plain.accelerator), "process_index", 1):
        elsewhere = make_rollout_func(threads=1)(prompts, plain)
    assert len({tuple(ids) for rollouts in (first, again, elsewhere) for ids in rollouts["completion_ids"]}) == 15


def test_an_evaluation_uses_up_none_of_the_training_draws(tiny, tmp_path):
    evaluated, other = (make_trainer(tiny("llama"), tmp_path) for _ in range(2))
    evaluated.model.eval()
    rollout_func(PROMPTS, evaluated)
    evaluated.model.train(), other.model.train()
    assert rollout_func(PROMPTS, evaluated) == rollout_func(PROMPTS, other)


def test_wrappers_are_stripped_and_merging_leaves_the_model_as_it_was(tiny):
    base = copy.deepcopy(tiny("llama").theirs).bfloat16()
    names = {name for name, _ in base.named_parameters()}
    model = peft.get_peft_model(
        base, peft.LoraConfig(target_modules=["q_proj", "embed_tokens"], init_lora_weights=False)
    )
    before = copy.deepcopy(model.state_dict())
    merged = plain_weights(torch.nn.DataParallel(torch.compile(model)))
    assert merged.keys() == names
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())
    for name, tensor in model.float().merge_and_unload().named_parameters():
        torch.testing.assert_close(merged[name].float(), tensor.data)


def test_what_cannot_be_synced_is_refused(tiny):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(InputError, match="Prompt tuning"):
        plain_weights(peft.get_peft_model(copy.deepcopy(tiny("llama").theirs), config))
    with pytest.raises(InputError, match="no option"):
        make_rollout_func(thread=1)
