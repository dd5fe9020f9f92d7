"""A pretrained language model, fine-tuned as its users do it."""

import pytest
import torch
import transformers

import normkit.torch as nk
from normkit.torch._run.autograd import DifferentiablePlan

pytestmark = pytest.mark.slow
NAME, STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", 6


def losses(prepare, folder):
    import peft

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    model = prepare(peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1)))
    tokens = transformers.AutoTokenizer.from_pretrained(NAME)(pytest.__doc__ * 3 + nk.convert.__doc__ * 3).input_ids
    rows = torch.tensor(tokens[:96]).view(4, 24)
    options = {"per_device_train_batch_size": 2, "learning_rate": 2e-3, "logging_steps": 1, "save_strategy": "no"}
    arguments = transformers.TrainingArguments(
        folder, max_steps=STEPS, gradient_checkpointing=True, use_cpu=True, report_to=[], **options
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in rows])
    trainer.train()
    return torch.tensor([[entry["loss"], entry["grad_norm"]] for entry in trainer.state.log_history[:STEPS]])


def test_trainer_with_lora_and_checkpointing_gives_the_same_losses(tmp_path, monkeypatch):
    sums, apply = [], DifferentiablePlan.apply
    monkeypatch.setattr(
        DifferentiablePlan, "apply", lambda plan, call: sums.append(plan.job.has_shortcut) or apply(plan, call)
    )
    theirs, ours = losses(lambda model: model, tmp_path), losses(nk.convert, tmp_path)
    print(torch.cat([ours, theirs], dim=1))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=0)
    assert ours[-2:, 0].sum() < ours[:2, 0].sum() and any(sums) and not all(sums)
