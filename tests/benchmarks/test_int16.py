"""What int16 costs beside fp32, and how near it stays on real models and on the priming study."""

import time
from statistics import median

import polars as pl
import psutil
import pytest

import fastcloze
from tests.benchmarks.racing import default_and_fp32
from tests.benchmarks.test_precisions import published_rows
from tests.support.helpers import BASE, FASTCLOZE, research_data

GPT2 = "openai-community/gpt2"
MASKED = [
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "answerdotai/ModernBERT-base",
    "google-bert/bert-base-multilingual-cased",
]
CAUSAL = [
    "EleutherAI/pythia-70m",
    "EleutherAI/pythia-160m",
    "EleutherAI/gpt-neo-125m",
    "HuggingFaceTB/SmolLM2-135M",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
]
MODELS = [BASE, GPT2, *(pytest.param(name, marks=pytest.mark.full) for name in MASKED + CAUSAL)]
# They are model-written.
OTHER_SCRIPTS = [
    "Сегодня утром мы пошли на рынок и купили свежий хлеб.",
    "Кошка спит на подоконнике, пока идёт дождь.",
    "Η γάτα κοιμάται δίπλα στο παράθυρο όταν βρέχει.",
    "Το πρωί πήγαμε στην αγορά και αγοράσαμε ψωμί.",
    "今天早上我们去市场买了新鲜的面包。",
    "猫在窗台上睡觉，外面正在下雨。",
    "今朝、私たちは市場へ行って新しいパンを買いました。",
    "오늘 아침 우리는 시장에 가서 빵을 샀다.",
    "ذهبنا إلى السوق هذا الصباح واشترينا خبزا طازجا.",
    "הבוקר הלכנו לשוק וקנינו לחם טרי.",
    "आज सुबह हम बाज़ार गए और ताज़ी रोटी खरीदी।",
    "เช้านี้เราไปตลาดและซื้อขนมปังสด",
]


def seconds_and_peak_gb(*arguments):
    started, peak = time.perf_counter(), 0
    process = psutil.Popen([*FASTCLOZE, *map(str, arguments)])
    while process.poll() is None:
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.01)
    assert process.returncode == 0
    return time.perf_counter() - started, peak / 1e9


@pytest.mark.parametrize("model", [BASE, GPT2], ids=["bert", "gpt2"])
def test_its_start_and_its_memory(model, record, tmp_path):
    rows = pl.read_csv(research_data("priming/stimuli.csv"), columns=["context", "target"])
    rows = rows.with_columns(pl.col("context").str.replace_all(r"\[CLS] ?| ?\[SEP]", ""))

    def run(count, precision):
        rows.sample(count, seed=0).write_parquet(tmp_path / "rows.parquet")
        options = ["--model", model, "--device", "cpu", "--precision", precision, "--overwrite"]
        return seconds_and_peak_gb(
            "score", tmp_path / "rows.parquet", "-o", tmp_path / "o", *options
        )

    names = "fp32", "int16"
    rounds = [{name: run(10, name)[0] for name in names} for _ in range(4)][1:]  # One warms up.
    seconds = {name: median(each[name] for each in rounds) for name in names}
    peaks = {name: run(1500, name)[1] for name in names}
    record({"ten_rows_seconds": seconds, "peak_gb": peaks})
    assert seconds["int16"] <= seconds["fp32"] + 1
    assert peaks["int16"] <= peaks["fp32"]


@pytest.mark.parametrize("model", MODELS[1:])
def test_the_default_on_every_token(model, record):
    provo = research_data("provo/texts.txt").read_text("utf-8").splitlines()
    engines, errors = default_and_fp32(model), {}
    for name, texts in {"provo": provo, "other_scripts": OTHER_SCRIPTS}.items():
        found, exact = (each.words(texts, per_token=True)["surprisal_bits"] for each in engines)
        errors[name] = (found - exact).abs()
    record({name: [bits.mean(), bits.max()] for name, bits in errors.items()})
    assert engines[0].precision == "int16"
    assert max(bits.max() for bits in errors.values()) <= 0.03


@pytest.mark.parametrize("model", MODELS)
def test_its_scores_and_vectors(model, record):
    rows = published_rows().with_columns(
        pl.col("context").str.replace_all(r"\[CLS] ?| ?\[SEP]", "")
    )
    exact, rounded = (
        fastcloze.Engine(model, device="cpu", precision=name).score(rows, layers="all")
        for name in ("fp32", "int16")
    )
    errors, cosines = (rounded["surprisal_bits"] - exact["surprisal_bits"]).abs(), []
    for name in (name for name in exact.columns if name.startswith("layer_")):
        a, b = (found[name].drop_nulls().to_numpy().astype(float) for found in (exact, rounded))
        cosines.append(((a * b).sum(1) / ((a * a).sum(1) * (b * b).sum(1)) ** 0.5).min())
    record({"mean_bits": errors.mean(), "max_bits": errors.max(), "least_cosine": min(cosines)})
    assert errors.mean() <= 0.005
    assert min(cosines) >= 0.99999
