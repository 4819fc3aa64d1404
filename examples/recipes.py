"""accel in place of the checkpointing of TRL, PEFT and diffusers. Copy the recipe that you need.

In each, the lines that ask `with_accel` are all that changes; without it you get the library's own checkpointing.
`settings` go to the arguments. Before transformers 5.23, `activation_checkpointing` is `gradient_checkpointing`.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

import accel


def sft(model: Any, tokenizer: Any, dataset: Any, with_accel: bool = True, **settings: Any) -> Any:
    """Returns TRL's trainer, with LoRA. TRL's own fused head holds no logits, so `defer_logits` has nothing to do."""
    import peft
    import trl

    arguments = trl.SFTConfig(activation_checkpointing=not with_accel, **settings)  # TRL's default is True
    adapters = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = trl.SFTTrainer(model, arguments, train_dataset=dataset, processing_class=tokenizer, peft_config=adapters)
    if with_accel:
        accel.convert(trainer.model, budget=0)  # only now has it its adapters
    return trainer


def dpo(model: Any, tokenizer: Any, dataset: Any, with_accel: bool = True, **settings: Any) -> Any:
    """The same for preferences. The reference model runs without gradients, so it needs no converting."""
    import peft
    import trl

    arguments = trl.DPOConfig(activation_checkpointing=not with_accel, **settings)
    adapters = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = trl.DPOTrainer(
        model, args=arguments, train_dataset=dataset, processing_class=tokenizer, peft_config=adapters
    )
    if with_accel:
        accel.convert(trainer.model, budget=0)
    return trainer


def qlora(name: str, tokenizer: Any, dataset: Any, with_accel: bool = True, **settings: Any) -> Any:
    """Returns transformers' trainer, for a model in bitsandbytes' 4 bits. The rows of the dataset have `input_ids`."""
    import peft
    import transformers as hf

    in_4_bits = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = hf.AutoModelForCausalLM.from_pretrained(name, quantization_config=in_4_bits)
    model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=not with_accel)  # by default True
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    if with_accel:
        accel.convert(model, budget=0.1, defer_logits=True)
    collator = hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    return hf.Trainer(model, hf.TrainingArguments(**settings), data_collator=collator, train_dataset=dataset)


def diffusers_lora(
    unet: Any, scheduler: Any, batches: Iterable[tuple[torch.Tensor, torch.Tensor]], with_accel: bool = True
) -> Iterator[float]:
    """Trains adapters on latents and the embeddings of their captions, and yields each step's loss."""
    import peft

    unet.requires_grad_(False).train()
    unet.add_adapter(peft.LoraConfig(r=16, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
    if with_accel:
        accel.convert(unet, budget=0)
    else:
        unet.enable_gradient_checkpointing()
    optimizer = torch.optim.AdamW([weight for weight in unet.parameters() if weight.requires_grad], lr=1e-4)
    for latents, captions in batches:
        noise = torch.randn_like(latents)
        times = torch.randint(scheduler.config.num_train_timesteps, (len(latents),), device=latents.device)
        predicted = unet(scheduler.add_noise(latents, noise, times), times, captions).sample
        loss = torch.nn.functional.mse_loss(predicted, noise)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()
