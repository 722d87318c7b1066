"""What FP8 does to a picture, with a VAE's real weights. It needs a GPU with FP8, diffusers and scikit-image.

    python benchmarks/fp8_quality.py stabilityai/sd-vae-ft-mse float16 [PICTURE.png]

Photographs of 512x512 are encoded and decoded in float32. Their latents are then decoded in that dtype: by haloconv
with FP8, and by PyTorch with the same layers' operands rounded as haloconv rounds them.
"""

import copy
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import diffusers
import numpy as np
import skimage
import torch

import haloconv.torch  # noqa: F401  # for a source tree, it registers the back end
from haloconv._core.reference import filters_in_e4m3

PHOTOGRAPHS = ("astronaut", "camera", "immunohistochemistry", "hubble_deep_field")
SIDE = 512
DIFFERENCE_GAIN = 8


class Sample(NamedTuple):
    photograph: Any  # from -1 to 1, as is the decode
    latents: Any
    decode: Any


def photograph(name: str) -> Any:
    pixels = np.atleast_3d(getattr(skimage.data, name)())[:SIDE, :SIDE]
    return (torch.tensor(pixels).permute(2, 0, 1).expand(1, 3, -1, -1) / 127.5 - 1).contiguous()


def in_float32(vae: Any, name: str) -> Sample:
    image = photograph(name).to(vae.device)
    latents = vae.encode(image).latent_dist.mean
    return Sample(image, latents, vae.decode(latents).sample)


def rounded_layers(vae: Any) -> Iterator[Any]:
    names = ("conv1", "conv2")  # of the residual blocks
    return (module for name, module in vae.decoder.named_modules() if name.endswith(names))


def simulated(vae: Any) -> Any:
    vae = copy.deepcopy(vae)
    for layer in rounded_layers(vae):
        layer.weight.copy_(torch.tensor(filters_in_e4m3(layer.weight.double().cpu().numpy())))
        layer.register_forward_pre_hook(lambda _, x: x[0].clamp(-448, 448).to(torch.float8_e4m3fn).to(x[0].dtype))
    return vae


def decoders(vae: Any) -> dict[str, Callable[[Any], Any]]:
    return {
        "fp8": torch.compile(vae.decode, backend="haloconv", options={"haloconv.precision": "fp8"}),
        "simulated": simulated(vae).decode,
    }


def psnr(image: Any, reference: Any) -> float:
    return float(10 * torch.log10(4 / (image.float().clamp(-1, 1) - reference.clamp(-1, 1)).square().mean()))


def report(ways: dict[str, Callable[[Any], Any]], samples: dict[str, Sample], dtype: Any, picture: str | None) -> None:
    print("PSNR in dB against the float32 decode, and against the photograph")
    for name, sample in samples.items():
        images = {way: decode(sample.latents.to(dtype)).sample.float() for way, decode in ways.items()}
        cells = (f"{way} {psnr(x, sample.decode):.2f}, {psnr(x, sample.photograph):.3f}" for way, x in images.items())
        print(f"{name}: float32 {psnr(sample.decode, sample.photograph):.3f}; {'; '.join(cells)}")
        if picture and name == PHOTOGRAPHS[0]:
            exact, rounded = sample.decode.clamp(-1, 1), images["fp8"].clamp(-1, 1)
            row = torch.cat([exact, rounded, (DIFFERENCE_GAIN * (rounded - exact)).clamp(-1, 1)], 3)[0]
            skimage.io.imsave(picture, (row.permute(1, 2, 0) * 127.5 + 127.5).round().byte().cpu().numpy())


@torch.no_grad()
def main(model: str, dtype_name: str, picture: str | None = None) -> None:
    torch.backends.cudnn.allow_tf32 = False
    vae, dtype = diffusers.AutoencoderKL.from_pretrained(model).cuda(), getattr(torch, dtype_name)
    samples = {name: in_float32(vae, name) for name in PHOTOGRAPHS}
    report(decoders(vae.to(dtype)), samples, dtype, picture)


if __name__ == "__main__":
    main(*sys.argv[1:])
