"""Decodes latents with diffusers' AutoencoderKL, in eager PyTorch and with haloconv's back end of torch.compile.

    python examples/vae_decode.py                                    # Stable Diffusion's layers, with random weights
    python examples/vae_decode.py --model stabilityai/sd-vae-ft-mse  # a name on the Hugging Face Hub, or a folder

It needs `pip install 'haloconv[models]'`. For careful timing, use `haloconv bench model:vae`.
"""

import argparse
import time

import torch
from diffusers import AutoencoderKL

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.float16) if ON_GPU else ("cpu", torch.float32)


def load(name: str | None) -> AutoencoderKL:
    if name:
        return AutoencoderKL.from_pretrained(name)
    return AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
    )


def timed(decode, latents: torch.Tensor) -> tuple[torch.Tensor, float]:
    """The image, and the milliseconds of a second call: the first one compiles."""
    decode(latents).sample.cpu()
    start = time.perf_counter()
    image = decode(latents).sample.cpu()
    return image.float(), (time.perf_counter() - start) * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="pretrained weights; the default is random ones")
    parser.add_argument("--width", type=int, default=768 if ON_GPU else 48)
    parser.add_argument("--height", type=int, default=1024 if ON_GPU else 64)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    vae = load(arguments.model).eval().to(DEVICE, DTYPE)
    reduction = 2 ** (len(vae.config.block_out_channels) - 1)
    shape = (1, vae.config.latent_channels, arguments.height // reduction, arguments.width // reduction)
    latents = torch.randn(shape, device=DEVICE, dtype=DTYPE)

    decode = torch.compile(vae.decode, backend="haloconv")  # the one line

    with torch.no_grad():
        expected, eager_ms = timed(vae.decode, latents)
        image, our_ms = timed(decode, latents)
    print(f"{image.shape[3]}x{image.shape[2]} on {DEVICE}: PyTorch {eager_ms:.1f} ms, haloconv {our_ms:.1f} ms")
    print(f"Largest difference: {(image - expected).abs().max():.2e}, in values up to {expected.abs().max():.2f}")


if __name__ == "__main__":
    main()
