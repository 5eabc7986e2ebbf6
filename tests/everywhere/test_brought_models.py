"""Detectors, speech models and a diffusion pipeline, from their own libraries and called as their users call them."""

import runpy
import wave
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import convsmith as cs
from tests.networks import Function, error_of, import_torchvision
from tests.places import CPU, GPUS, on

pytestmark = pytest.mark.filterwarnings("ignore")
anywhere = on([CPU, GPUS[-1]])


@pytest.fixture(autouse=True)
def _exact_and_seeded():
    import_torchvision()
    torch.manual_seed(0)
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def example(name):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))["main"]


def test_detr_finds_the_cat(tmp_path, capsys):
    Image.fromarray(np.load(Path(cs.__file__).with_name("cli") / "cat.npy")).save(tmp_path / "cat.png")
    example("detr")(tmp_path / "cat.png", 320)
    lines = capsys.readouterr().out.splitlines()
    assert any(line.startswith("cat") for line in lines)
    assert lines[-1].startswith("PyTorch finds the same boxes")


def test_piper_speaks(tmp_path, capsys):
    example("piper")(str(tmp_path / "speech.wav"))
    assert "ONNX Runtime gives the same" in capsys.readouterr().out
    with wave.open(str(tmp_path / "speech.wav")) as file:
        assert 1 < file.getnframes() / file.getframerate() < 3


@anywhere
def test_wav2vec2_with_a_mask(place):
    from transformers import Wav2Vec2ForCTC

    model = Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h", num_hidden_layers=2).to(place.device)
    x, times = torch.randn(2, 4000).to(place.device), torch.arange(4000, device=place.device)
    masks = [(times < torch.tensor(lengths).to(times)[:, None]).long() for lengths in ([4000, 3000], [1500, 4000])]
    with place.options():
        engine = cs.compile(model, x, kwargs={"attention_mask": masks[0]})
    for mask in masks:
        assert error_of(engine(x, attention_mask=mask).logits, model(x, attention_mask=mask).logits) < 1e-3


@anywhere
def test_rt_detr(place):
    from transformers import RTDetrConfig, RTDetrForObjectDetection, RTDetrResNetConfig

    from convsmith.bench.networks import enliven

    backbone = RTDetrResNetConfig(hidden_sizes=[16, 32, 64, 128], depths=[1] * 4, out_indices=[2, 3, 4])
    config = RTDetrConfig(backbone_config=backbone, encoder_in_channels=[32, 64, 128], decoder_layers=2, num_queries=20)
    x, model = torch.randn(2, 3, 96, 96), RTDetrForObjectDetection(config).eval()
    module = enliven(Function(lambda x, own: [(y := own(x)).logits, y.pred_boxes], model), x).to(place.device)
    x = x.to(place.device)
    with place.options():
        assert error_of(cs.compile(module, x)(x), module(x)) < 1e-3


@anywhere
def test_raft(place):
    model = import_torchvision().models.optical_flow.raft_small().eval().to(place.device)
    frames = torch.randn(2, 1, 3, 128, 128).to(place.device)
    with place.options():
        assert error_of(cs.compile(model, *frames, 2)(*frames, num_flow_updates=2), model(*frames, 2)) < 1e-3


def seeded_pipeline():
    import diffusers

    widths = {"block_out_channels": [32, 64], "layers_per_block": 1}
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        down_block_types=["CrossAttnDownBlock2D", "DownBlock2D"],
        up_block_types=["UpBlock2D", "CrossAttnUpBlock2D"],
        cross_attention_dim=32,
        **widths,
    )
    vae = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 2, up_block_types=["UpDecoderBlock2D"] * 2, **widths
    )
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    return diffusers.StableDiffusionPipeline(vae.eval(), None, None, unet.eval(), scheduler, None, None, None, False)


@anywhere
@pytest.mark.parametrize("way", ["engines", "the backend"])
def test_a_pipeline_with_its_networks_compiled_in_place(place, way, caplog):
    pipe, text = seeded_pipeline().to(place.device), torch.randn(2, 1, 7, 32).to(place.device)

    def picture():
        prompts = {"prompt_embeds": text[0], "negative_prompt_embeds": text[1]}
        return pipe(**prompts, num_inference_steps=3, generator=torch.Generator().manual_seed(1), output_type="pt")[0]

    wanted, latents = picture(), torch.zeros(2, 4, 8, 8, device=place.device)
    with place.options():
        if way == "engines":
            keywords = {"encoder_hidden_states": text[:, 0], "return_dict": False}
            pipe.unet.forward = cs.compile(pipe.unet, latents, pipe.scheduler.timesteps[0], kwargs=keywords)
            keywords = {"return_dict": False, "generator": torch.Generator()}
            pipe.vae.decode = cs.compile(pipe.vae.decode, latents[:1], kwargs=keywords)
        else:
            for module in (pipe.unet, pipe.vae.decoder):
                module.compile(backend="convsmith", options={"freeze": True}, fullgraph=True)
        assert error_of(picture(), wanted) < 1e-3
    assert "leaves to PyTorch" not in caplog.text
