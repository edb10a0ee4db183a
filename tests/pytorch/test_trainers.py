"""Patched models in Hugging Face's Trainer, and TRL's trainers under softlane.trl.enable()."""

import importlib
import warnings

import numpy as np
import pytest

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("st", "trl")]
WORDS = ["<pad>", "<eos>", *(f"w{i}" for i in range(31998))]
SETTINGS = {
    "max_steps": 5, "logging_steps": 1, "per_device_train_batch_size": 4, "learning_rate": 0.05,
    "optim": "sgd", "report_to": [], "save_strategy": "no", "use_cpu": True, "bf16": False,
    "disable_tqdm": True,
}  # fmt: skip


def tiny_model(transformers, seed=0, kind="llama", vocab_size=42, **options):
    transformers.set_seed(seed)
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=vocab_size, hidden_size=16, intermediate_size=16, num_hidden_layers=1,
        num_attention_heads=2, num_key_value_heads=2, head_dim=8, initializer_range=0.3,
        pad_token_id=0, bos_token_id=None, eos_token_id=1, **options,
    )  # fmt: skip
    return transformers.AutoModelForCausalLM.from_config(config)


def outcome_of(trainer):
    """What it has logged, but for times, and its weights."""
    trainer.train()
    logs = [
        {k: v for k, v in entry.items() if not any(w in k for w in ("time", "second"))}
        for entry in trainer.state.log_history
    ]
    return logs, trainer.model.state_dict()


def assert_same(torch, found, expected):
    assert len(expected[0]) > 5
    for own, stock in zip(found[0], expected[0], strict=True):
        assert own == pytest.approx(stock, rel=1e-4, abs=1e-4, nan_ok=True)
    torch.testing.assert_close(found[1], expected[1], rtol=0, atol=1e-4)


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_a_patched_model_goes_through_all_of_trainer(torch, transformers, tmp_path, smoothing):
    module = importlib.import_module("softlane.transformers")
    data = [{"input_ids": x, "labels": x.where(x > 9, -100)} for x in torch.randint(42, (16, 6))]
    options = {"label_smoothing_factor": smoothing, "gradient_accumulation_steps": 2, **SETTINGS}
    results = []
    for prepare in (lambda model: model, module.patch):
        arguments = transformers.TrainingArguments(tmp_path, **options)
        trainer = transformers.Trainer(
            prepare(tiny_model(transformers)), arguments, None, data, data
        )
        before = module.call_counts()
        outcome, loss = outcome_of(trainer), trainer.evaluate()["eval_loss"]
        counts = np.subtract(module.call_counts(), before).tolist()
        trainer.compute_metrics = lambda found: {"mean": found.predictions.mean()}
        mean, logits = trainer.evaluate()["eval_mean"], trainer.predict(data).predictions
        results.append((outcome, (loss, mean, logits)))
    assert_same(torch, results[1][0], results[0][0])
    torch.testing.assert_close(results[1][1], results[0][1], rtol=0, atol=1e-4)
    assert counts == [12, 0]


def test_trainers_that_read_the_logits_get_them(torch, transformers, tmp_path):
    class Wrapper(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, input_ids, labels):
            return self.model(input_ids, labels=labels, use_cache=False)

    class WithAccuracy(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **options):
            loss, outputs = super().compute_loss(model, inputs, True, **options)
            self.log({"mean_class": outputs.logits.argmax(-1).float().mean().item()})
            return (loss, outputs) if return_outputs else loss

    data = [{"input_ids": x, "labels": x} for x in torch.randint(42, (16, 6))]
    results = []
    for prepare in (lambda model: model, importlib.import_module("softlane.transformers").patch):
        arguments = transformers.TrainingArguments(tmp_path, **SETTINGS)
        trainer = WithAccuracy(Wrapper(prepare(tiny_model(transformers))), arguments, None, data)
        results.append((outcome_of(trainer), trainer.predict(data).predictions))
    assert_same(torch, results[1][0], results[0][0])
    torch.testing.assert_close(results[1][1], results[0][1], rtol=0, atol=1e-4)


def test_a_batch_without_labels_does_a_real_model_no_harm(
    torch, transformers, pretrained, tmp_path
):
    tokenizer = transformers.AutoTokenizer.from_pretrained(pretrained)
    texts = ["The sky is blue.", "Water is very wet.", "Two and two make four.", "Cats like fish."]
    data = [{"input_ids": x, "labels": x} for x in tokenizer(texts).input_ids]
    data[1]["labels"] = [-100] * len(data[1]["labels"])
    options = SETTINGS | {"per_device_train_batch_size": 1, "learning_rate": 0.01}
    results = []
    for prepare in (lambda model: model, importlib.import_module("softlane.transformers").patch):
        model = transformers.AutoModelForCausalLM.from_pretrained(pretrained, dtype=torch.float32)
        arguments = transformers.TrainingArguments(tmp_path, **options)
        results.append(outcome_of(transformers.Trainer(prepare(model), arguments, None, data)))
    assert_same(torch, results[1], results[0])


def test_a_loss_function_of_the_users_gets_logits_and_a_warning(torch, transformers, tmp_path):
    model = importlib.import_module("softlane.transformers").patch(tiny_model(transformers))
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(tmp_path, **SETTINGS),
        compute_loss_func=lambda outputs, _labels, **_: outputs.logits.sum(),
    )
    tokens = torch.randint(42, (2, 6))
    with pytest.warns(UserWarning, match="its logits go through sum"):
        loss = trainer.compute_loss(model, {"input_ids": tokens, "labels": tokens})
    torch.testing.assert_close(loss, model(tokens).logits.sum())


def trl_trainer(
    trl, transformers, name, folder, temperature=None, prepare=None, smoothing=0, **model_options
):
    tokenizers, datasets = map(importlib.import_module, ("tokenizers", "datasets"))
    known = WORDS[: model_options.get("vocab_size", 42)]
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(known)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<eos>"
    )
    # With a real vocabulary, a batch has more than 2 MiB of logits.
    draw, lengths = np.random.default_rng(0), (2, 6) if len(known) < 100 else (6, 12)

    def texts():
        return [" ".join(["", *draw.choice(known[2:], draw.integers(*lengths))]) for _ in range(20)]

    columns = {
        "SFT": {"completion": texts()},
        "DPO": {"chosen": texts(), "rejected": texts()},
        "KTO": {"completion": texts(), "label": [True, False] * 10},
    }.get(name, {})
    settings, others = SETTINGS | {"label_smoothing_factor": smoothing}, {}
    if name in ("DPO", "KTO", "Distillation"):
        role = "teacher_model" if name == "Distillation" else "ref_model"
        others[role] = tiny_model(transformers, 1, **model_options)
    if name in ("GRPO", "RLOO", "Distillation"):
        settings["max_completion_length"] = 2 * lengths[0]
    if name in ("GRPO", "RLOO"):
        settings |= {"num_generations": 2, "temperature": temperature or 1.0}
        others["reward_funcs"] = lambda completions, **_: [c.count("1") / 2 for c in completions]
    # RLOO loads its reference model from where the model came from.
    tiny_model(transformers, **model_options).save_pretrained(folder / "model")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
    return getattr(trl, f"{name}Trainer")(
        model=prepare(model) if prepare else model,
        args=getattr(trl, f"{name}Config")(str(folder), **settings),
        train_dataset=datasets.Dataset.from_dict({"prompt": texts(), **columns}),
        processing_class=tokenizer,
        **others,
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("SFT", "DPO", "KTO", "GRPO", "RLOO", "Distillation")),
        *(
            (name, {"vocab_size": len(WORDS), "temperature": 0.7, **model})
            for name in ("SFT", "DPO", "GRPO")
            for model in (
                {"kind": "gemma2", "final_logit_softcapping": 2.0},
                {"kind": "cohere"},
                {},
            )
        ),
    ],
)
def test_trls_trainers_follow_their_stock_runs(torch, transformers, trl, tmp_path, name, options):
    module = importlib.import_module("softlane.trl")
    # softlane draws other tokens than PyTorch, so the stock run has to draw with it too.
    patches = importlib.import_module("softlane.transformers")
    draws = name in ("GRPO", "RLOO")
    prepare = (lambda model: patches.patch(model, loss=False, sampling=True)) if draws else None
    expected = outcome_of(
        trl_trainer(trl, transformers, name, tmp_path, prepare=prepare, **options)
    )
    before = module.call_counts()
    with module.enable():
        found = outcome_of(trl_trainer(trl, transformers, name, tmp_path, **options))
    assert_same(torch, found, expected)
    used, left = np.subtract(module.call_counts(), before)
    assert (used >= 5, left) == (True, 0)
    assert trl.trainer.utils._ChunkedLogProbFunction is trl.kernels.ChunkedLogProbFunction


def test_grpo_never_decodes_with_the_weights_of_an_earlier_step(
    torch, transformers, trl, tmp_path, monkeypatch
):
    decoding = importlib.import_module("softlane.transformers._decoding")
    outcomes, screened = [], []
    for least_weights in (2**40, 0):
        monkeypatch.setattr(decoding, "LEAST_WEIGHTS", least_weights)
        with importlib.import_module("softlane.trl").enable():
            trainer = trl_trainer(trl, transformers, "GRPO", tmp_path, vocab_size=70000)
            trainer.generation_config.top_k = trainer.generation_kwargs["top_k"] = 20
            outcomes.append(outcome_of(trainer))
            kept = decoding._heads.get(trainer.model.lm_head)
            screened.append(kept[1].statistics().screened_calls if kept else 0)
        assert trainer.model.lm_head not in decoding._heads
        assert type(trainer.model.lm_head) is torch.nn.Linear
    assert_same(torch, *outcomes)
    assert (screened[0], screened[1] > 30) == (0, True)


def test_a_trl_that_computes_something_else_is_refused(trl, monkeypatch):
    module = importlib.import_module("softlane.trl")
    utilities = importlib.import_module("trl.trainer.utils")

    class Changed(trl.kernels.ChunkedLogProbFunction):
        @classmethod
        def apply(cls, hidden, *others):
            return trl.kernels.ChunkedLogProbFunction.apply(2 * hidden, *others)

    module._stand_ins.cache_clear()
    monkeypatch.setattr(utilities, "_ChunkedLogProbFunction", Changed)
    with pytest.raises(RuntimeError, match=r"differs from 1\.20.*other results"):
        module.enable()
    assert utilities._ChunkedLogProbFunction is Changed


@pytest.mark.parametrize("wrapper", ["Trainer", "SFT"])
def test_unpatch_works_through_what_trainers_leave_on_a_model(
    torch, transformers, trl, tmp_path, wrapper
):
    module, tokens = importlib.import_module("softlane.transformers"), torch.randint(42, (2, 6))
    if wrapper == "SFT":
        model = trl_trainer(trl, transformers, "SFT", tmp_path, prepare=module.patch).model
    else:
        arguments = transformers.TrainingArguments(tmp_path, **SETTINGS | {"bf16": True})
        data = [{"input_ids": x, "labels": x} for x in tokens]
        model, before = module.patch(tiny_model(transformers)), module.call_counts()
        transformers.Trainer(model, arguments, None, data).train()
        assert module.call_counts() == (before.softlane + 5, before.pytorch)
    output = module.unpatch(model)(tokens, labels=tokens)
    assert type(output.logits) is torch.Tensor
    expected = torch.nn.functional.cross_entropy(output.logits[:, :-1].mT, tokens[:, 1:])
    torch.testing.assert_close(output.loss, expected)


def test_trls_sft_is_fused_or_says_why_not(torch, transformers, trl, tmp_path):
    module, own = (importlib.import_module(f"softlane.{name}") for name in ("transformers", "trl"))
    before = module.call_counts()
    with pytest.warns(UserWarning, match=r"call softlane\.trl\.enable"):
        trl_trainer(trl, transformers, "SFT", tmp_path, prepare=module.patch).train()
    assert module.call_counts() == (before.softlane, before.pytorch + 5)
    outcomes = []
    for prepare in (None, module.patch):
        trainer = trl_trainer(trl, transformers, "SFT", tmp_path, prepare=prepare, smoothing=0.1)
        with own.enable(), warnings.catch_warnings(record=True) as given:
            warnings.simplefilter("always")
            outcomes.append(outcome_of(trainer))
        assert any("it smooths labels" in str(w.message) for w in given) == (prepare is None)
    assert module.call_counts().softlane == before.softlane + 5
    assert_same(torch, *outcomes)
