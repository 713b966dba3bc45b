"""A user's script, which knows nothing of distfuse: a Trainer, then an Accelerator loop. Usage: MODEL OUTPUT."""

import json
import sys
from pathlib import Path

import accelerate
import peft
import torch
import transformers

folder, output = sys.argv[1], Path(sys.argv[2])
ids = torch.randint(0, 97, (37, 12), generator=torch.Generator().manual_seed(0))
# Answers of uneven length, so that a wrong weighting of ranks or passes changes the result.
rows = [{"input_ids": row, "labels": row.masked_fill(torch.arange(12) < n % 9, -100)} for n, row in enumerate(ids)]


def lora_model():
    base = transformers.AutoModelForCausalLM.from_pretrained(folder)
    transformers.set_seed(0)
    return peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"))


arguments = transformers.TrainingArguments(
    output / "trainer",
    max_steps=4,
    per_device_train_batch_size=2,
    per_device_eval_batch_size=2,
    gradient_accumulation_steps=2,
    learning_rate=3e-2,
    max_grad_norm=0.3,
    logging_steps=1,
    save_steps=2,
    use_cpu=True,
    disable_tqdm=True,
    report_to="none",
)
trainer = transformers.Trainer(lora_model(), arguments, train_dataset=rows[:32], eval_dataset=rows[32:])
trainer.train()
result = {name: [entry[name] for entry in trainer.state.log_history[:4]] for name in ("loss", "grad_norm")}
result["eval_loss"] = [trainer.evaluate()["eval_loss"]]
trainer.save_model(output / "adapter")

accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
model = lora_model()
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-2)
model, optimizer, loader = accelerator.prepare(model, optimizer, torch.utils.data.DataLoader(rows[:16], batch_size=2))
result["loop"] = []
for batch in loader:
    with accelerator.accumulate(model):
        loss = model(**batch).loss
        accelerator.backward(loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
        optimizer.zero_grad()
    result["loop"].append(accelerator.reduce(loss.detach(), "mean").item())
if accelerator.is_main_process:
    (output / "result.json").write_text(json.dumps(result))
