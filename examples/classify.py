"""Classifies a photograph with the pretrained timm/resnet18.a1_in1k, in PyTorch and then with haloconv patched in.

    python examples/classify.py [PHOTOGRAPH]

It needs `pip install 'haloconv[models,plot]'`, and downloads the weights from the Hugging Face Hub on its first run.
The default photograph is the portrait of Grace Hopper that comes with Matplotlib.
"""

import argparse
import sys

import timm
import torch
from PIL import Image

import haloconv.torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def sample_photograph() -> str:
    from matplotlib import cbook

    return cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)


def top_five(title: str, model: torch.nn.Module, batch: torch.Tensor) -> list[int]:
    with torch.inference_mode():
        probabilities, classes = model(batch)[0].softmax(0).topk(5)
    names = timm.data.ImageNetInfo()
    print(title)
    for probability, index in zip(probabilities.tolist(), classes.tolist(), strict=True):
        print(f"  {probability:6.1%}  {names.index_to_description(index)}")
    return classes.tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photograph", nargs="?", help="an image file")
    photograph = Image.open(parser.parse_args().photograph or sample_photograph()).convert("RGB")

    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval().to(DEVICE)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    batch = transform(photograph).unsqueeze(0).to(DEVICE)

    expected = top_five("PyTorch", model, batch)
    haloconv.torch.patch(model)  # the one line
    if top_five("haloconv", model, batch) != expected:
        sys.exit("The top five differ.")
    print("The top five are the same.")


if __name__ == "__main__":
    main()
