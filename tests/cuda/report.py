"""`make gpu-report`: test this GPU, measure it, and write one short table about it.

It downloads nothing, and needs no polars. The models have random weights in their real shapes.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

from fastcloze.bench import report

ROOT = Path(__file__).parents[2]
BOTH_HEADS = ["--gpu-tuning", "default", "--gpu-tuning", "summed-entropy"]
# Each is one run of `fastcloze bench`, with the tuned PyTorch loop among its peers.
BENCHMARKS = {
    "bert-base-uncased": ["--workload", "cloze", "--sweep-gpu"],
    "gpt2": ["--workload", "text", "--workload", "completions", *BOTH_HEADS],
}


def run_tests(folder, options):
    """Return how many passed. A test that was skipped has proved nothing, so it is a failure."""
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", f"--junitxml={folder}/tests.xml"]
    failed = subprocess.run([*command, *options], cwd=ROOT).returncode
    suite = ElementTree.parse(folder / "tests.xml").getroot()[0]
    if n_skipped := int(suite.get("skipped")):
        sys.exit(f"{n_skipped} gpu tests were skipped. Check that nvidia-smi -L lists a GPU.")
    if failed:
        sys.exit("The gpu tests failed, so no speed is reported. Please send us their output.")
    return int(suite.get("tests"))


def run_bench(folder, model, options):
    file = folder / f"{Path(model).name}.json"
    fixed = ["--device", "cuda", "--random-weights", "--peers", "--model", model, "--json", file]
    if subprocess.run([sys.executable, "-m", "fastcloze", "bench", *fixed, *options]).returncode:
        sys.exit(f"The benchmark of {model} failed.")
    return json.loads(file.read_text())


def table(n_tests, records):
    """Give our settings and the tuned loop as Markdown. The other peers are in the JSON files."""
    hardware = records[0]["hardware"]
    versions = ", ".join(f"{name} {version}" for name, version in hardware["versions"].items())
    lines = [f"GPU: {hardware['gpu']}. CPU: {hardware['cpu']}, {hardware['cores']} cores."]
    lines += [f"All {n_tests} gpu tests pass. {versions}.", ""]
    lines += ["| Model | Workload | Run by | Rows/s | Error against fp32 on the CPU |"]
    lines += ["|---|---|---|---|---|"]
    missing = []
    for record in records:
        for workload in report.workloads(record):
            found = report.comparison(record, workload)
            cells = found[workload], found["Rows/s"], found["Error against fp32 on the CPU"]
            lines += [
                f"| {record['model']} | {workload} | {' | '.join(row)} |"
                for row in zip(*cells, strict=True)
                if row[0].startswith(("fastcloze", "tuned loop, fp16"))
            ]
        missing += [
            f"\nNot timed for {record['model']}: {name}. {reason}"
            for name, reason in record["not_timed"].items()
            if name.startswith(("fastcloze", "tuned loop, fp16"))
        ]
    return "\n".join([*lines, *missing, ""])


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to bench.")
    parser.add_argument("--out", type=Path, default=ROOT / ".benchmarks" / "gpu")
    parser.add_argument("--pytest", default="", help="more options for pytest, such as '-n 8'")
    given, options = parser.parse_known_args()
    (folder := given.out.resolve()).mkdir(parents=True, exist_ok=True)
    (folder / "report.md").unlink(missing_ok=True)
    n_tests = run_tests(folder, given.pytest.split())
    records = [run_bench(folder, model, own + options) for model, own in BENCHMARKS.items()]
    (folder / "report.md").write_text(text := table(n_tests, records))
    print(f"\n{text}\nThis table is in {folder / 'report.md'}.")


if __name__ == "__main__":
    main()
