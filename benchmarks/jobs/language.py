"""Jobs on language models. Each step of training has 512 tokens, or at Gemma's shape 1,024."""

import copy
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import datasets
import tokenizers
import torch
import transformers
import trl

import softlane.trl
from benchmarks.jobs import Pair, training_step, under
from softlane.transformers import patch

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAMES = {"pretrained": PRETRAINED, "gpt2": "openai-community/gpt2"}
# Random models, whose head is most of their work.
_RANDOM = {"llama": (2, 128, 49152), "qwen3": (4, 256, 151936)}
# The shape of Gemma-3-270M.
_GEMMA = {
    "num_hidden_layers": 18, "hidden_size": 640, "vocab_size": 262144, "intermediate_size": 2048,
    "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 256, "sliding_window": 512,
}  # fmt: skip


def model_of(kind: str, is_small: bool, dtype: torch.dtype) -> Any:
    """Returns a pretrained or a random model of this kind."""
    if kind == "gemma" and not is_small:
        config = transformers.Gemma3TextConfig(**_GEMMA)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    if kind in NAMES and not is_small:
        return transformers.AutoModelForCausalLM.from_pretrained(NAMES[kind], dtype=dtype)
    layers, features, classes = (1, 16, 100) if is_small else _RANDOM[kind]
    config = transformers.AutoConfig.for_model(
        "llama" if is_small else kind, num_hidden_layers=layers, hidden_size=features,
        vocab_size=classes, intermediate_size=3 * features, num_attention_heads=4,
        num_key_value_heads=4, head_dim=features // 4, pad_token_id=0, eos_token_id=1,
    )  # fmt: skip
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def _with_patch(model: Any, call: Callable[[Any], Any], **options: bool) -> Pair:
    """Both run one model's parameters. A copy of its modules is patched."""
    shared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    patched = patch(copy.deepcopy(model, shared), **options)
    return partial(call, model), partial(call, patched)


def fine_tuning(kind: str, dtype: torch.dtype, is_small: bool) -> Pair:
    """A step of a plain training loop."""
    model = model_of(kind, is_small, dtype).train()
    length = 8 if is_small else 256 if kind == "gemma" else 128
    tokens = torch.randint(model.config.vocab_size, (4, length))
    step = training_step(model, lambda own: own(tokens, labels=tokens).loss)
    return _with_patch(model, step)


def generation(kind: str, dtype: torch.dtype, is_small: bool) -> Pair:
    """16 new tokens for each of 32 prompts of one token, with top-p 0.9 and no top-k."""
    model = model_of(kind, is_small, dtype).eval()
    model.generation_config.eos_token_id = None
    prompts = torch.randint(3, model.config.vocab_size, (32, 1))
    options = {"do_sample": True, "top_p": 0.9, "top_k": 0, "max_new_tokens": 16}
    return _with_patch(
        model, lambda own: own.generate(prompts, **options), loss=False, sampling=True
    )


def trl_training(name: str, kind: str, dtype: torch.dtype, is_small: bool) -> Pair:
    """A step of TRL's SFT or DPO trainer, with the optimizer's. bfloat16 has autocast too."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(100)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w0", eos_token="w1"
    )

    def texts(length: int) -> list[str]:
        rows = torch.randint(2, 10, (4, 3 if is_small else length)).tolist()
        return ["".join(f" w{i}" for i in row) for row in rows]

    is_dpo = name == "DPO"
    columns = {"prompt": texts(16), "chosen": texts(111), "rejected": texts(111)}
    settings = getattr(trl, f"{name}Config")(
        tempfile.gettempdir(), per_device_train_batch_size=2 if is_dpo else 4, use_cpu=True,
        bf16=False, activation_checkpointing=False, report_to=[],
    )  # fmt: skip
    trainer = getattr(trl, f"{name}Trainer")(
        model=model_of(kind, is_small, dtype),
        args=settings,
        train_dataset=datasets.Dataset.from_dict(columns if is_dpo else {"text": texts(127)}),
        processing_class=tokenizer,
        **({"ref_model": model_of(kind, is_small, dtype)} if is_dpo else {}),
    )
    batch, model = next(iter(trainer.get_train_dataloader())), trainer.model.train()

    def loss() -> Any:
        with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
            return trainer.compute_loss(model, dict(batch))

    return under(softlane.trl.enable, training_step(model, loss))


def distillation(kind: str, dtype: torch.dtype, is_small: bool, with_models: bool = True) -> Pair:
    """A step on the loss of TRL's distillation trainer, or that loss and its gradients alone."""
    student, teacher = (
        model_of(kind, is_small, dtype).train(),
        model_of(kind, is_small, dtype).eval(),
    )
    tokens = torch.randint(student.config.vocab_size, (4, 8 if is_small else 128))
    module = trl.trainer.distillation_trainer

    def states() -> tuple[Any, Any]:
        with torch.no_grad():
            theirs = teacher.model(tokens).last_hidden_state.flatten(0, 1)
        return student.model(tokens).last_hidden_state.flatten(0, 1), theirs

    def loss(own: Any, theirs: Any) -> Any:
        layers = own, student.lm_head.weight, None, theirs, teacher.lm_head.weight.detach(), None
        return module.ChunkedDivergenceFunction.apply(*layers, 0.5)[0].mean()

    if with_models:
        return under(softlane.trl.enable, training_step(student, lambda: loss(*states())))
    own, theirs = states()
    learners = own.detach().requires_grad_(), student.lm_head.weight
    return under(
        softlane.trl.enable, lambda: torch.autograd.grad(loss(learners[0], theirs), learners)
    )
