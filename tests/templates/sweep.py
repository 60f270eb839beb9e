"""Puts every chat template in a folder through the checks of `tokentape check`, each on a stand-in vocabulary.

python -m tests.templates.sweep FOLDER [--details]
"""

import argparse
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from gateway.templates.checks import PLAIN_CHAT, Finding, check_template, compare_with_transformers
from gateway.templates.files import load_model_files
from gateway.templates.model import ChatModel
from recorder.errors import TokentapeError
from tests.support.stand_ins import write_stand_in

VERDICTS = {
    "passes": "pass",
    "fails": "fail a check, though the gateway starts",
    "refused": "are refused at start",
}


@dataclass(frozen=True)
class Result:
    verdict: str
    family: str
    failures: list[Finding]


def check(path):
    with tempfile.TemporaryDirectory() as folder:
        try:
            write_stand_in(Path(folder), path.read_text(encoding="utf-8"))
            model = ChatModel(load_model_files(folder))
        except TokentapeError as error:
            return Result("refused", "", [Finding("loading", "failed", str(error))])
        findings = [*check_template(model), compare_with_transformers(model)]
    failures = [finding for finding in findings if finding.status == "failed"]
    if any(failure.check in PLAIN_CHAT for failure in failures):
        verdict = "refused"
    elif failures:
        verdict = "fails"
    else:
        verdict = "passes"
    return Result(verdict, model.family.name, failures)


def sweep(folder):
    """The result for each template, by its file's name."""
    return {path.stem: check(path) for path in sorted(folder.glob("*.jinja"))}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="A folder of .jinja files.")
    parser.add_argument("--details", action="store_true", help="Say why each check failed.")
    arguments = parser.parse_args()
    results = sweep(arguments.folder)
    if not results:
        parser.error(f"There is no .jinja file in {arguments.folder}.")
    for name, result in results.items():
        failed = ", ".join(failure.check for failure in result.failures)
        print(f"{name:52} {result.verdict:8} {result.family:18} {failed}".rstrip())
        if arguments.details:
            for failure in result.failures:
                print(f"    {failure.check}: {failure.detail}")
    counts = Counter(result.verdict for result in results.values())
    print(f"\nOf {len(results)} templates:")
    for verdict, meaning in VERDICTS.items():
        print(f"{counts[verdict]:5} {meaning}")


if __name__ == "__main__":
    main()
