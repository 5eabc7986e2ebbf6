"""Networks with attention, norms and gates, from their own libraries. Each is imported only when it is needed."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

from convsmith.errors import Unsupported


class ModernNetwork(NamedTuple):
    name: str
    shape: tuple[int, ...]  # of its input
    library: str
    make: Callable[[Any], Any]  # takes the library, and returns a module with random weights
    call: Callable[[Any, Any], Any] = lambda module, x: module(x)

    def module(self) -> Any:
        try:
            return self.make(import_module(self.library))
        except (ImportError, RuntimeError) as error:
            raise Unsupported(f"{self.name} comes from {self.library}, which cannot be imported ({error})") from None


def _vae_decoder(diffusers: Any) -> Any:
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    return diffusers.AutoencoderKL(**blocks, block_out_channels=[128, 256, 512, 512], layers_per_block=2).decoder


def _unet(diffusers: Any) -> Any:
    sizes = {"sample_size": 64, "in_channels": 4, "out_channels": 4, "attention_head_dim": 32}
    unet = diffusers.UNet2DModel(**sizes, block_out_channels=(224, 448, 672, 896))
    unet.register_buffer("step", import_module("torch").tensor([500.0]))
    return unet


def _unet3d(nets: Any) -> Any:
    sizes = {"kernel_size": [3] * 5, "strides": [1, 2, 2, 2, 2], "upsample_kernel_size": [2] * 4}
    return nets.DynUNet(spatial_dims=3, in_channels=1, out_channels=3, **sizes)


def _from_timm(name: str, model: str, batch: int) -> ModernNetwork:
    return ModernNetwork(name, (batch, 3, 224, 224), "timm", lambda timm: timm.create_model(model))


MODERN_NETWORKS = [
    ModernNetwork("sd_vae_decoder", (1, 4, 128, 128), "diffusers", _vae_decoder),
    ModernNetwork(
        "diffusion_unet", (4, 4, 64, 64), "diffusers", _unet, lambda unet, x: unet(x, unet.step, return_dict=False)[0]
    ),
    ModernNetwork(
        "whisper_encoder",
        (8, 80, 3000),
        "transformers",
        lambda transformers: transformers.WhisperModel(transformers.WhisperConfig()).encoder,
        lambda encoder, x: encoder(x).last_hidden_state,
    ),
    _from_timm("vit_b16", "vit_base_patch16_224", 16),
    *(_from_timm(name, name, 32) for name in ("efficientnet_b0", "convnextv2_tiny", "densenet121")),
    ModernNetwork(
        "hifigan",
        (4, 600, 80),
        "transformers",
        lambda transformers: transformers.SpeechT5HifiGan(transformers.SpeechT5HifiGanConfig(initializer_range=0.03)),
    ),
    ModernNetwork("unet3d", (1, 1, 128, 128, 128), "monai.networks.nets", _unet3d),
    ModernNetwork(
        "wan_vae_decoder",
        (1, 16, 3, 32, 32),
        "diffusers",
        lambda diffusers: diffusers.AutoencoderKLWan(),
        lambda vae, x: vae.decode(x, return_dict=False)[0],
    ),
]
