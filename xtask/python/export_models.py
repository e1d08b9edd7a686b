"""Writes reference models as ONNX files, the way their users get them.

Usage: export_models.py FOLDER NAME...
"""

import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
import transformers
from huggingface_hub import hf_hub_download


def published(repo: str, file: str, out: Path) -> None:
    shutil.copyfile(hf_hub_download(repo, file), out)


def vision(name: str, out: Path, *, pretrained: bool = True, dynamo: bool) -> None:
    torch.manual_seed(0)
    model = timm.create_model(name, pretrained=pretrained)
    if not pretrained:  # settle the batch-norm statistics, or the outputs vanish
        with torch.no_grad():
            for _ in range(30):
                model.train()(torch.randn(4, 3, 224, 224))
    batch = {0: "batch"}
    options: dict[str, Any] = (
        {"dynamic_shapes": (batch,)}
        if dynamo
        else {"dynamic_axes": {"image": batch, "logits": batch}, "opset_version": 17}
    )
    torch.onnx.export(
        model.eval(),
        (torch.randn(2, 3, 224, 224),),
        out,
        input_names=["image"],
        output_names=["logits"],
        dynamo=dynamo,
        **options,
    )


class FirstOutput(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]


def text(repo: str, out: Path) -> None:
    model = FirstOutput(transformers.AutoModel.from_pretrained(repo)).eval()
    ids = torch.randint(1000, 2000, (2, 16))
    mask = torch.ones_like(ids)
    mask[1, 12:] = 0
    axes = {0: "batch", 1: "sequence"}
    torch.onnx.export(
        model,
        (ids, mask),
        out,
        input_names=["input_ids", "attention_mask"],
        output_names=["output"],
        dynamic_shapes=(axes, axes),
        dynamo=True,
    )


MODELS: dict[str, Callable[[Path], None]] = {
    "minilm": partial(published, "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm-int8": partial(published, "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "resnet50": partial(vision, "resnet50.a1_in1k", dynamo=False),
    "resnet18": partial(vision, "resnet18.a1_in1k", dynamo=True),
    # Random weights: good for speed and for agreement with a peer, not for accuracy.
    "mobilenetv3": partial(vision, "mobilenetv3_large_100", pretrained=False, dynamo=False),
    "bert-base": partial(text, "google-bert/bert-base-uncased"),
}


def export(name: str, folder: Path) -> None:
    """The model's own file arrives last, so that an interrupted export leaves none."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        MODELS[name](Path(scratch, f"{name}.onnx"))
        for file in sorted(Path(scratch).iterdir(), key=lambda file: file.suffix == ".onnx"):
            file.replace(folder / file.name)


if __name__ == "__main__":
    for model_name in sys.argv[2:]:
        export(model_name, Path(sys.argv[1]))
