"""Speak a sentence with a Piper voice. Then turn its noise off, and compare the samples with ONNX Runtime's.

    pip install onnx onnxruntime huggingface_hub
    python examples/piper.py speech.wav ["$(espeak-ng -q --ipa -v en-us 'Any other sentence')"]

The model works out how long each phoneme lasts, so the length of its output depends on data.
"""

import json
import sys
import wave
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

import convsmith as cs

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SENTENCE = "ðə kˈæt sˈæt ɔnðə mˈæt."  # noqa: RUF001 (phonemes)


def main(path: str, phonemes: str = SENTENCE) -> None:
    model, settings = (hf_hub_download("rhasspy/piper-voices", name) for name in (VOICE, f"{VOICE}.json"))
    config = json.loads(Path(settings).read_text(encoding="utf-8"))
    # A voice expects marks at both ends, and a pause after each symbol.
    ids = [
        number for symbol in f"^{'_'.join(['', *phonemes.strip(), ''])}$" for number in config["phoneme_id_map"][symbol]
    ]
    text = {"input": np.array([ids]), "input_lengths": np.array([len(ids)])}
    scales = np.array([config["inference"][name] for name in ("noise_scale", "length_scale", "noise_w")], np.float32)

    engine = cs.compile(model, seed=0)
    samples, rate = engine(**text, scales=scales).ravel(), config["audio"]["sample_rate"]
    with wave.open(path, "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((samples.clip(-1, 1) * 32767).astype("<i2").tobytes())
    print(f"Wrote {samples.size / rate:.1f} s of speech to {path}, on {engine.device}.")

    quiet = text | {"scales": np.array([0, scales[1], 0], np.float32)}
    ours, (theirs,) = engine(quiet), onnxruntime.InferenceSession(model).run(None, quiet)
    if ours.shape != theirs.shape or np.abs(ours - theirs).max() > 1e-3:
        sys.exit("ONNX Runtime gives other samples.")
    print(f"ONNX Runtime gives the same {ours.size} samples, to within {np.abs(ours - theirs).max():.1e}.")


if __name__ == "__main__":
    main(*sys.argv[1:3])
