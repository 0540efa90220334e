"""Fine-tunes a language model on the lines of a text file, with and without `hybridops.patch`.

pip install transformers accelerate peft
python examples/trainer_finetuning.py distilbert/distilgpt2 README.md --lora
"""

import argparse
import tempfile

import torch
import transformers

import hybridops
from text_files import lines_of


def finetune(name: str, lines: list[str], options: argparse.Namespace) -> None:
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    if options.lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    if name == "patched":
        model = hybridops.patch(model)

    has_gpu = torch.cuda.is_available()
    longest = min(512, tokenizer.model_max_length)
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            max_steps=options.steps,
            per_device_train_batch_size=options.batch,
            bf16=has_gpu,
            dataloader_pin_memory=has_gpu,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(
            model,
            settings,
            transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
            [tokenizer(each, truncation=True, max_length=longest) for each in lines],
        )
        if has_gpu:
            torch.cuda.reset_peak_memory_stats()
        found = trainer.train().metrics
    peak = f", {torch.cuda.max_memory_allocated() / 2**20:.0f} MiB at most" if has_gpu else ""
    print(f"{name}: loss {found['train_loss']:.4f}, {found['train_runtime']:.1f} s in all{peak}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a folder or a hub name")
    parser.add_argument("text", help="a file with one sample on each line")
    parser.add_argument("--lora", action="store_true", help="train adapters, and not the weights")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=8)
    options = parser.parse_args()
    if min(options.steps, options.batch) < 1:
        parser.error("--steps and --batch must be at least 1")
    try:
        lines = lines_of(options.text)
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {options.text}: {error}")
    for name in ("eager", "patched"):
        finetune(name, lines, options)


if __name__ == "__main__":
    main()
