"""Run under transformers 4: reads a JSON list of calls, and prints each one's sequences and scores."""

import json
import sys

import torch
import transformers as hf

assert hf.__version__.startswith("4.")
answers = []
for folder, calls in json.load(sys.stdin).items():
    config = hf.AutoConfig.from_pretrained(folder)
    model = (hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM).from_pretrained(folder)
    for ids, settings in calls:
        batch = {"input_ids": torch.tensor([ids]), "attention_mask": torch.ones(1, len(ids), dtype=torch.long)}
        output = model.generate(**batch, **settings, return_dict_in_generate=True, output_scores=True)
        answers.append([output.sequences.tolist(), output.sequences_scores.tolist()])
print(json.dumps(answers))
