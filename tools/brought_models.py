"""Times two detectors and a diffusion pipeline, untuned and in float16, beside `torch.compile`.

python tools/brought_models.py [detr] [yolo] [pipeline]   (needs a GPU, and transformers, ultralytics or diffusers)

The weights are seeded. The times are wall times in microseconds, because a call may wait for a size on the way.
"""

import copy
import io
import json
import sys
from collections.abc import Callable
from itertools import cycle
from types import SimpleNamespace
from typing import Any

import onnx
import torch
from torch import nn

import convsmith as cs
from convsmith.bench.modern import in_float16, relative_error
from convsmith.bench.networks import enliven
from convsmith.bench.stopwatch import captured, race_wall

Contenders = dict[str, Callable[[], Any]]
_CANDIDATES, _OVERLAP, _MOST_BOXES = 300, 0.7, 300  # the boxes that enter NMS, its threshold, and its limit
_TOLERANCE, _PICTURES = 0.05, 8


def compiled(module: nn.Module, **keywords: Any) -> Any:
    return torch.compile(module, dynamic=False, options={"freezing": True, **keywords})


def halved(module: Any) -> Any:
    return copy.deepcopy(module).half().to(memory_format=torch.channels_last)


def agree(got: torch.Tensor, wanted: torch.Tensor) -> None:
    if not (error := relative_error(got.float(), wanted.float())) < _TOLERANCE:
        sys.exit(f"the engine is wrong: its relative error is {error:.2g}")


def detr() -> Contenders:
    """DETR with a ResNet-50, on one picture of 800x1066."""
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    x = in_float16(torch.randn(1, 3, 800, 1066, device="cuda"))
    model = DetrForObjectDetection(DetrConfig(backbone_config=ResNetConfig(out_features=["stage4"]))).cuda().eval()
    for name, variance in model.named_buffers():
        if name.endswith("running_var"):
            variance.fill_(2)  # so that the residual sums stay within float16
    engine, peer = cs.compile(model, x, dtype="float16", io_dtype="float16"), compiled(halved(model))
    agree(engine(x).logits, model(x.float()).logits)
    return {"convsmith": lambda: engine(x), "torch.compile": captured(lambda: peer(x)).replay}


def yolo_with_nms(x: torch.Tensor) -> tuple[nn.Module, float, onnx.ModelProto]:
    """YOLOv8n, the score that `_CANDIDATES` boxes exceed, and the file that Ultralytics' exporter makes of both."""
    from ultralytics.engine.exporter import NMSModel
    from ultralytics.nn.tasks import DetectionModel

    model: Any = enliven(DetectionModel("yolov8n.yaml", verbose=False).to(x.device), x)
    model.task, model.model[-1].export, model.model[-1].format = "detect", True, "onnx"
    least = float(model(x)[0, 4:].amax(0).topk(_CANDIDATES).values[-1])
    arguments = SimpleNamespace(
        format="onnx", dynamic=False, agnostic_nms=False, conf=least, iou=_OVERLAP, max_det=_MOST_BOXES
    )
    file: Any = io.BytesIO()
    torch.onnx.export(NMSModel(model, arguments).eval(), (x,), file, dynamo=False, opset_version=17)
    return model, least, onnx.load_from_string(file.getvalue())


def yolo() -> Contenders:
    """On pictures of 640x640, one at a time, with different numbers of boxes.

    The peer's network is replayed in a CUDA graph, and torchvision's NMS follows.
    """
    from torchvision.ops import batched_nms

    x = torch.randn(1, 3, 640, 640, device="cuda")
    model, least, exported = yolo_with_nms(x)
    peer, half, found = compiled(halved(model)), in_float16(x), {}

    def suppressed(prediction: torch.Tensor) -> torch.Tensor:
        rows = prediction[0].T.float()
        scores, classes = rows[:, 4:].max(1)
        rows = torch.cat([rows[:, :4], scores[:, None], classes[:, None]], 1)[scores > least]
        return rows[batched_nms(rows[:, :4], rows[:, 4], rows[:, 5], _OVERLAP)[:_MOST_BOXES]]

    # Rounding moves scores across the threshold, so the boxes are compared in float32.
    wanted = suppressed(model(x))[:100]
    agree(cs.compile(exported)(x)[0, : len(wanted), 4], wanted[:, 4])
    engine, graph = cs.compile(exported, dtype="float16"), captured(lambda: found.update(prediction=peer(half)))
    pictures = [x * (1 - number / 100) for number in range(_PICTURES)]
    ours, theirs = cycle(pictures), cycle(pictures)
    return {
        "convsmith": lambda: engine(next(ours)),
        "torch.compile": lambda: (half.copy_(next(theirs)), graph.replay(), suppressed(found["prediction"])),
    }


def pipeline() -> Contenders:
    """Stable Diffusion 1.5's U-Net and VAE: 10 steps with guidance, for one picture of 512x512."""
    import diffusers

    with torch.device("cuda"):
        unet = diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768)
        vae = diffusers.AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 4,
            up_block_types=["UpDecoderBlock2D"] * 4,
            block_out_channels=[128, 256, 512, 512],
            layers_per_block=2,
        )
    text = torch.randn(2, 1, 77, 768, device="cuda").half()

    def made() -> Any:
        scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
        parts = (halved(vae.eval()), None, None, halved(unet.eval()), scheduler, None, None, None, False)
        (pipe := diffusers.StableDiffusionPipeline(*parts)).set_progress_bar_config(disable=True)
        return pipe

    def picture(pipe: Any) -> Any:
        prompts = {"prompt_embeds": text[0], "negative_prompt_embeds": text[1]}
        return pipe(**prompts, num_inference_steps=10, generator=torch.Generator().manual_seed(1), output_type="pt")[0]

    ours, theirs, latents = made(), made(), torch.zeros(2, 4, 64, 64, device="cuda").half()
    wanted = picture(ours)
    keywords = {"encoder_hidden_states": text[:, 0], "return_dict": False}
    ours.unet.forward = cs.compile(ours.unet, latents, ours.scheduler.timesteps[0], kwargs=keywords)
    keywords = {"return_dict": False, "generator": torch.Generator()}
    ours.vae.decode = cs.compile(ours.vae.decode, latents[:1], kwargs=keywords)
    agree(picture(ours), wanted)
    theirs.unet = compiled(theirs.unet, **{"triton.cudagraphs": True})
    theirs.vae.decoder = compiled(theirs.vae.decoder)
    return {"convsmith": lambda: picture(ours), "torch.compile": lambda: picture(theirs)}


MODELS = {"detr": detr, "yolo": yolo, "pipeline": pipeline}


def main(names: list[str]) -> None:
    rows = []
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
        for name in names or MODELS:
            torch.manual_seed(0)
            times = race_wall(MODELS[name](), laps=7, calls=1 if name == "pipeline" else 20)
            rows.append({"network": name, "convsmith_us": times["convsmith"], "peer_us": times["torch.compile"]})
    print(json.dumps({"gpu": torch.cuda.get_device_name(), "suites": {"brought": {"networks": rows}}}))


if __name__ == "__main__":
    main(sys.argv[1:])
