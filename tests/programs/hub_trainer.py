"""A Hugging Face dataset and ``Trainer``."""

import datasets
import transformers

table = datasets.Dataset.from_csv("train.csv", keep_in_memory=True, cache_dir="cache")
table = table.cast_column("path", datasets.Image()).class_encode_column("label")
processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16})


def preprocess(rows):
    return {**processor(rows["path"], return_tensors="pt"), "labels": rows["label"]}


def examples(rows):
    return rows.with_transform(preprocess)


def accuracy(found):
    return {"accuracy": (found.predictions.argmax(1) == found.label_ids).mean()}


parts = table.train_test_split(0.25, seed=0)
sizes = {"hidden_size": 16, "intermediate_size": 16, "image_size": 16, "patch_size": 8}
config = transformers.ViTConfig(num_hidden_layers=1, num_attention_heads=1, **sizes)
arguments = transformers.TrainingArguments(
    "run", num_train_epochs=6, learning_rate=0.01, remove_unused_columns=False, report_to="none"
)
trainer = transformers.Trainer(
    transformers.ViTForImageClassification(config),
    arguments,
    train_dataset=examples(parts["train"]),
    eval_dataset=examples(parts["test"]),
    compute_metrics=accuracy,
)
trainer.train()
score = trainer.evaluate()["eval_accuracy"]
validation = trainer.get_eval_dataloader()
