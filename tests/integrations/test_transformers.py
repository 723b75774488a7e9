import pytest
import torch


@pytest.mark.parametrize("accumulate", [1, 2])
def test_it_fires_in_every_mode(tmp_path, log, switches, accumulate):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    from streamkit.integrations.transformers import EmptyCacheHook

    class Model(torch.nn.Linear):
        def forward(self, x, labels):
            log.append("t" if self.training else "v")
            out = super().forward(x)
            return {"loss": (out - labels).square().mean(), "logits": out}

    data = [{"x": torch.ones(1), "labels": torch.ones(1)}] * 4
    arguments = transformers.TrainingArguments(
        str(tmp_path),
        num_train_epochs=2,
        per_device_train_batch_size=1,
        per_device_eval_batch_size=2,
        gradient_accumulation_steps=accumulate,
        eval_strategy="epoch",
        save_strategy="epoch",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
    )
    trainer = transformers.Trainer(
        Model(1, 1),
        arguments,
        train_dataset=data,
        eval_dataset=data,
        callbacks=[EmptyCacheHook(**switches)],
    )
    trainer.train()
    trainer.predict(data)

    before, after, each = ("!" * on for on in switches.values())
    train = before + 4 * f"t{each}" + after
    val = f"v{before}{each}v{each}{after}"  # no event precedes the first batch
    assert "".join(log) == 2 * (train + val) + val
