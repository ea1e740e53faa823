"""Trains t5-small for a few steps and predicts, with and without `attach`. Needs: pip install ".[torch]" accelerate"""

import os
import tempfile

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import transformers as hf

from samewise.integrations.transformers import attach

NAME = "google-t5/t5-small"
PAIRS = [
    ("The ferry leaves at noon.", "Die Fähre legt um zwölf Uhr ab."),
    ("Please close the window before you leave.", "Bitte schließ das Fenster, bevor du gehst."),
    ("The library is open until ten.", "Die Bibliothek ist bis zehn geöffnet."),
    ("She repaired the old bicycle herself.", "Sie hat das alte Fahrrad selbst repariert."),
]

tokenizer, model = hf.AutoTokenizer.from_pretrained(NAME), hf.AutoModelForSeq2SeqLM.from_pretrained(NAME)
dataset = [tokenizer(f"translate English to German: {english}", text_target=german) for english, german in PAIRS]

attachment = attach(model)  # The one line that is added.

with tempfile.TemporaryDirectory() as folder:
    arguments = hf.Seq2SeqTrainingArguments(
        folder,
        max_steps=2,
        learning_rate=1e-3,
        eval_strategy="steps",
        eval_steps=1,
        predict_with_generate=True,
        generation_num_beams=4,
        generation_max_length=24,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
    )
    trainer = hf.Seq2SeqTrainer(
        model,
        arguments,
        data_collator=hf.DataCollatorForSeq2Seq(tokenizer, model),
        train_dataset=dataset,
        eval_dataset=dataset,
        compute_metrics=lambda evaluation: {"tokens": evaluation.predictions.shape[1]},
    )
    trainer.train()
    with_samewise = trainer.predict(dataset)
    attachment.detach()
    without = trainer.predict(dataset)

print(*tokenizer.batch_decode(with_samewise.predictions, skip_special_tokens=True), sep="\n")
print("The same predictions:", with_samewise.predictions.tolist() == without.predictions.tolist())
