"""Networks from their own libraries. On a GPU they are compiled from float16 modules that lie there."""

import copy
import warnings

import numpy as np
import pytest
import torch

import convsmith as cs
import convsmith.torch
from tests.networks import Function, import_torchvision
from tests.photographs import crops
from tests.places import CPU, GPUS, on

pytestmark = pytest.mark.filterwarnings("ignore")
anywhere = on([CPU, GPUS[-1]])


@pytest.fixture(autouse=True)
def _torchvision():
    import_torchvision()


def attention_steps(place, module, x):
    """Checks the engine: in float32 against PyTorch, and in float16 against what PyTorch's float16 achieves."""
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        wanted, allowed = module(x), 2e-5
        if place.device == "cuda":
            module, x = module.cuda().half(), x.cuda().half()
            allowed = 1.5 * (module(x).cpu() - wanted).norm() / wanted.norm()
    with place.options():
        engine = cs.compile(module, x)
    assert (engine(x).cpu() - wanted).norm() / wanted.norm() < allowed
    return [step.kind for step in engine.explain().steps].count("attention")


@anywhere
def test_whispers_pretrained_encoder(place):
    from transformers import WhisperFeatureExtractor, WhisperModel

    seconds = np.arange(80_000) / 16_000
    chirp = np.sin(2 * np.pi * 200 * seconds**2) * np.sin(5 * seconds)
    features = WhisperFeatureExtractor()(chirp, sampling_rate=16_000, return_tensors="pt").input_features
    encoder = WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    assert attention_steps(place, Function(lambda x, own: own(x).last_hidden_state, encoder), features) == 4


@anywhere
def test_a_pretrained_vision_transformer(place):
    from transformers import ViTForImageClassification

    model = ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    assert (
        attention_steps(place, Function(lambda x, own: own(x).logits, model), torch.from_numpy(crops(1, 0)[:1])) == 12
    )


@anywhere
def test_stable_diffusions_vae_decoder(place):
    from diffusers import AutoencoderKL

    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    decoder = AutoencoderKL(**blocks, block_out_channels=[32, 64]).decoder.eval()
    assert attention_steps(place, decoder, torch.randn(1, 4, 12, 12)) == 1


@anywhere
def test_stable_diffusions_text_conditioned_unet(place):
    from diffusers import UNet2DConditionModel

    torch.manual_seed(0)
    unet = UNet2DConditionModel(
        down_block_types=["CrossAttnDownBlock2D", "DownBlock2D"],
        up_block_types=["UpBlock2D", "CrossAttnUpBlock2D"],
        block_out_channels=[64, 128],
        layers_per_block=1,
        cross_attention_dim=48,
    )

    def denoised(x, own):
        """The time step and the text depend on the input, so that neither is folded into a constant."""
        text = x.flatten(1)[:, :480].reshape(2, 10, 48)
        return own(x, (x[:, 0, 0, 0] > 0) * 400 + 81, text, return_dict=False)[0]

    assert attention_steps(place, Function(denoised, unet), torch.randn(2, 4, 16, 16)) == 8


@anywhere
def test_a_causal_video_decoder(place):
    from diffusers import AutoencoderKLWan

    torch.manual_seed(0)
    vae = AutoencoderKLWan(base_dim=8, dim_mult=[1, 2], num_res_blocks=1, temperal_downsample=[True]).eval()
    decode = Function(lambda x, own: own.decode(x, return_dict=False)[0], vae)
    assert attention_steps(place, decode, torch.randn(1, 16, 3, 4, 5)) == 3


@anywhere
def test_r2plus1d(place):
    torch.manual_seed(0)
    model = import_torchvision().models.video.r2plus1d_18().eval()
    assert attention_steps(place, model, torch.randn(1, 3, 4, 32, 32)) == 0


@anywhere
def test_monais_unet_trains_and_then_runs_as_an_engine(place):
    from monai.networks.nets import UNet

    torch.manual_seed(0)
    device = "cuda" if place.device == "cuda" else "cpu"
    original = UNet(3, 1, 2, channels=(4, 8, 16), strides=(2, 2), num_res_units=2).to(device, torch.float64)
    converted, x = cs.torch.convert(copy.deepcopy(original)), torch.randn(2, 1, 8, 12, 16)
    ours, theirs = (
        torch.autograd.grad(model(x.to(device, torch.float64)).square().mean(), list(model.parameters()))
        for model in (converted, original)
    )
    torch.testing.assert_close(ours, theirs)
    assert {type(each) for each in converted.modules()} >= {cs.torch.Conv3d, cs.torch.ConvTranspose3d}
    assert attention_steps(place, converted.to("cpu", torch.float32).eval(), x) == 0
