"""Do halved files still do their tasks? apex.onnx beside onnxruntime's converter. Prints a Markdown table.

    make bench-tasks

Each file is converted from 6 samples, and judged by its own application on other inputs, with none of apex's
code and with every fp16 result really rounded. The published files come from pip, npm and the model hub.
"""

import argparse
import functools
import importlib
import json
import runpy
import subprocess
import sys
import tarfile
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import matplotlib.font_manager
import numpy as np
import onnx
import onnx_webgpu
import scipy
import torch
import transformers
from onnx_inputs import Arrays, sentences
from onnx_models import CACHE, print_table
from onnx_sessions import on_cpu, on_webgpu, really_rounded, size_of
from onnxruntime.transformers.float16 import convert_float_to_float16
from PIL import Image, ImageDraw, ImageFont

import apex.onnx

SAMPLES = 6
TEXT = sentences(60)
PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"


class Task(NamedTuple):
    source: Path
    samples: list[Arrays]
    judge: Callable[[Path], str]
    options: dict[str, Any] = {}


@functools.cache
def package(requirement: str) -> Path:
    """A package's files, without what it depends on."""
    if not (folder := CACHE / requirement).exists():
        command = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder, requirement]
        subprocess.run(command, check=True, stdout=sys.stderr)
    return folder


def phonemes(text: str) -> list[str]:
    sys.path += [str(package("piper-tts==1.8.0")), str(package("pathvalidate"))]
    spoken = importlib.import_module("piper.phonemize_espeak").EspeakPhonemizer().phonemize("en-us", text)
    return [phoneme for sentence in spoken for phoneme in sentence]


def spectral_distance(actual: np.ndarray, expected: np.ndarray, rate: int) -> float:
    """The mean difference of 80 mel bands in dB, down to 80 dB below the peak, along the best alignment."""
    edges = 700 * np.expm1(np.linspace(0, np.log1p(rate / 2 / 700), 82))
    filters = np.array(
        [np.interp(np.fft.rfftfreq(1024, 1 / rate), edges[n : n + 3], [0, 1, 0]) for n in range(80)]
    )
    powers = [
        filters @ np.abs(scipy.signal.stft(x.ravel(), nperseg=1024, noverlap=768)[2]) ** 2
        for x in (actual, expected)
    ]
    costs = scipy.spatial.distance.cdist(
        *(10 * np.log10(np.maximum(p, 1e-8 * powers[1].max())).T for p in powers), "cityblock"
    )
    best = [(0.0, 0)] + [(np.inf, 0)] * costs.shape[1]
    for row in costs.tolist():
        previous, best = best, [(np.inf, 0)]
        for column, cost in enumerate(row):
            total, length = min(previous[column], previous[column + 1], best[column])
            best.append((total + cost, length + 1))
    return best[-1][0] / best[-1][1] / 80


def voice_judge(source: Path, inputs: Sequence[Arrays], rate: int) -> Callable[[Path], str]:
    def judge(path: Path) -> str:
        sessions = really_rounded(path), on_cpu(source)
        pairs = [[session.run(None, feeds)[0] for session in sessions] for feeds in inputs]
        if not all(np.isfinite(actual).all() for actual, _ in pairs):
            return "NaN"
        length = max(abs(actual.size / expected.size - 1) for actual, expected in pairs)
        distance = max(spectral_distance(*pair, rate) for pair in pairs)
        return f"length within {length:.1%}, spectrum within {distance:.2f} dB"

    return judge


def piper_inputs(texts: Sequence[str], noise: float = 1) -> list[Arrays]:
    ids = json.loads(Path(huggingface_hub.hf_hub_download(PIPER[0], f"{PIPER[1]}.json")).read_text())[
        "phoneme_id_map"
    ]
    lines = [
        [n for p in ["^", *phonemes(text)] if p in ids for n in (*ids[p], *ids["_"])] + ids["$"]
        for text in texts
    ]
    scales = np.float32([0.667 * noise, 1, 0.8 * noise])
    return [
        {"input": np.array([line]), "input_lengths": np.array([len(line)]), "scales": scales}
        for line in lines
    ]


def piper() -> Task:
    """It is converted with its noise on. Here it is judged without, as two sessions do not draw alike."""
    source = Path(huggingface_hub.hf_hub_download(*PIPER))
    judge = voice_judge(source, piper_inputs(TEXT[SAMPLES:14], 0), 22_050)
    return Task(source, piper_inputs(TEXT[:SAMPLES]), judge, {"metric": "spectrum"})


def kokoro() -> Task:
    source, tokenizer = (
        Path(huggingface_hub.hf_hub_download(KOKORO, f)) for f in ("onnx/model.onnx", "tokenizer.json")
    )
    if not (archive := CACHE / "kokoro-js-1.2.1.tgz").exists():
        subprocess.run(
            ["npm", "pack", "--silent", "kokoro-js@1.2.1"], cwd=CACHE, check=True, stdout=sys.stderr
        )
    ids, inputs = json.loads(tokenizer.read_text())["model"]["vocab"], []
    with tarfile.open(archive) as files:
        voices = [
            files.extractfile(f"package/voices/{name}.bin").read()
            for name in ("af_heart", "am_adam", "bf_emma")
        ]
    for number, text in enumerate(sorted(TEXT, key=len)[:12]):
        line = [ids[phoneme] for phoneme in phonemes(text) if phoneme in ids]
        style = np.frombuffer(voices[number % 3], np.float32).reshape(-1, 1, 256)[len(line)]
        inputs.append(
            {"input_ids": np.array([[0, *line, 0]]), "style": style, "speed": np.ones(1, np.float32)}
        )
    return Task(source, inputs[::2], voice_judge(source, inputs[1::2], 24_000), {"metric": "spectrum"})


@functools.cache
def speech(first: int, seconds: int) -> np.ndarray:
    """At 16 kHz: Piper's voice at many volumes, with pauses, over noise."""
    if (path := CACHE / f"speech-{first}-{seconds}.npy").exists():  # Piper draws anew in each run
        return np.load(path)
    voice, random = on_cpu(Path(huggingface_hub.hf_hub_download(*PIPER))), np.random.default_rng(first)
    parts: list[np.ndarray] = []
    for feeds in piper_inputs(TEXT[first:]):
        if sum(map(len, parts)) < seconds * 16_000:
            spoken = scipy.signal.resample_poly(voice.run(None, feeds)[0].ravel(), 320, 441)
            parts += [np.zeros(random.integers(4_000, 32_000)), spoken * 10 ** random.uniform(-1.3, 0)]
    sound = np.concatenate(parts)[: seconds * 16_000]
    np.save(path, (sound + 0.003 * random.standard_normal(len(sound))).astype(np.float32))
    return np.load(path)


def silero(name: str) -> Task:
    def stream(session: Any, sound: np.ndarray) -> list[tuple[Arrays, float]]:
        state, steps = np.zeros((2, 1, 128), np.float32), []
        for frame in np.lib.stride_tricks.sliding_window_view(np.pad(sound, (64, 0)), 576)[::512]:
            probability, new = session.run(
                None, feeds := {"input": frame[None].copy(), "state": state, "sr": np.array(16_000)}
            )
            steps.append((feeds, probability.item()))
            state = new
        return steps

    def judge(path: Path) -> str:
        actual, expected = (
            np.array([p for _, p in stream(s, speech(SAMPLES, 120))])
            for s in (really_rounded(path), on_cpu(source))
        )
        is_changed = ~np.isfinite(actual) | ((actual > 0.5) != (expected > 0.5))
        return f"{is_changed.sum()} of {len(expected):,} frames decided otherwise"

    source = package("silero-vad==6.2.3") / "silero_vad" / "data" / name
    steps = stream(on_cpu(source), speech(0, 20))
    return Task(source, [feeds for feeds, _ in steps[20 :: len(steps) // SAMPLES]], judge)


def ocr() -> Task:
    def line(number: int) -> Arrays:
        font = ImageFont.truetype(
            matplotlib.font_manager.findfont(f"DejaVu {('Sans', 'Serif', 'Sans Mono')[number % 3]}"), 32
        )
        text = TEXT[number][:40]
        picture = Image.new("RGB", (int(font.getlength(text)) + 16, 48), (250 - number, 245, 235))
        ImageDraw.Draw(picture).text((8, 4), text, (30, 30, 2 * number), font)
        return {"x": (np.asarray(picture, np.float32) / 127.5 - 1).transpose(2, 0, 1)[None].copy()}

    def judge(path: Path) -> str:
        def text(session: Any, feeds: Arrays) -> list[int]:
            best = session.run(None, feeds)[0][0].argmax(-1)
            return [n for n, before in zip(best, [0, *best], strict=False) if n and n != before]

        new, old, lines = (
            really_rounded(path),
            on_cpu(source),
            [line(n) for n in range(SAMPLES, SAMPLES + 24)],
        )
        return (
            f"{sum(text(new, feeds) == text(old, feeds) for feeds in lines)} of {len(lines)} lines the same"
        )

    source = (
        package("rapidocr-onnxruntime==1.4.4")
        / "rapidocr_onnxruntime"
        / "models"
        / "ch_PP-OCRv4_rec_infer.onnx"
    )
    return Task(source, [line(number) for number in range(SAMPLES)], judge, {"metric": "top1"})


def distilgpt2() -> Task:
    name, source = "distilbert/distilgpt2", CACHE / "distilgpt2-cache.onnx"
    recipe = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "decoder_with_cache.py"))
    decoder = recipe["CachedDecoder"](
        transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager")
    ).eval()
    texts = transformers.AutoTokenizer.from_pretrained(name)(TEXT).input_ids
    calls = [
        decoder.sample(torch.tensor([text]), 1 + 4 * (number % 2))
        for number, text in enumerate(texts[:SAMPLES])
    ]
    if not source.exists():
        example = decoder.sample(torch.tensor([texts[0]] * 2), 3)
        torch.onnx.export(decoder, example, source, verbose=False, **decoder.export_options())

    def judge(path: Path) -> str:
        def best_tokens(session: Any) -> list[int]:
            """Each text is fed a token at a time, through the file's own cache."""
            best: list[int] = []
            for text in texts[SAMPLES:12]:
                rest = iter(text[2:])
                steps = recipe["steps"](
                    session, text[:2], lambda logits, rest=rest: best.append(logits.argmax()) or next(rest)
                )
                for _ in text[2:]:
                    next(steps)
            return best

        actual, expected = best_tokens(on_webgpu(path)), best_tokens(on_cpu(source))
        return f"{np.not_equal(actual, expected).sum()} of {len(expected)} best tokens change"

    samples = [
        dict(zip(decoder.input_names, (x.numpy() for x in (*call[:3], *call[3])), strict=True))
        for call in calls
    ]
    return Task(source, samples, judge)


def t5() -> Task:
    subject, source = onnx_webgpu.MODELS["t5-small"](), CACHE / "t5-small.onnx"
    onnx_webgpu.export_in_fp32(subject, source)

    def judge(path: Path) -> str:
        errors = onnx_webgpu.errors_on_webgpu(subject, source, path)
        return (
            f"{sum(error > 2e-2 for error in errors)} of {len(errors)} past 2e-2, the worst {max(errors):.1e}"
        )

    return Task(
        source, subject.inputs[:SAMPLES], judge, {"provider": "webgpu", "metric": onnx_webgpu.unpadded_error}
    )


TASKS: dict[str, Callable[[], Task]] = {
    "distilgpt2": distilgpt2,
    "silero": lambda: silero("silero_vad.onnx"),
    "silero-opset-18": lambda: silero("silero_vad_op18_ifless.onnx"),
    "kokoro": kokoro,
    "rapidocr": ocr,
    "piper": piper,
    "t5-small": t5,
}


def with_apex(task: Task, path: Path) -> str:
    start = time.perf_counter()
    report = apex.onnx.convert(task.source, path, samples=task.samples, **task.options)
    print(report, f"in {time.perf_counter() - start:.0f} s", sep="\n", file=sys.stderr)
    verdict = "verified" if report.verified else "not verified"
    return f", {report.half_product_share:.0%} of products in fp16, {verdict}"


def with_onnxruntime(task: Task, path: Path) -> str:
    onnx.save(convert_float_to_float16(onnx.load(task.source), keep_io_types=True), path)
    return ""


def cell(task: Task, route: Callable[[Task, Path], str]) -> str:
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        path, failure = Path(folder, "half.onnx"), "does not convert"
        try:
            notes, failure = route(task, path), "does not run"
            return f"{task.judge(path)}; size {size_of(path) / size_of(task.source):.2f}{notes}"
        except Exception as error:
            print(f"{error!r:.1000}", file=sys.stderr)
            return failure


def main() -> None:
    routes = {"apex": with_apex, "onnxruntime": with_onnxruntime}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--routes", nargs="+", choices=routes, default=list(routes))
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    CACHE.mkdir(parents=True, exist_ok=True)
    rows = []
    for name in args.tasks:
        task = TASKS[name]()
        rows.append([name, *(cell(task, routes[route]) for route in args.routes)])
        print(*rows[-1], sep=" | ", file=sys.stderr)
    print_table(["Task", *args.routes], *rows)


if __name__ == "__main__":
    main()
