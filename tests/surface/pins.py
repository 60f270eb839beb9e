"""The files that say what each release offers, and the rule by which today's code is held to them.

A surface maps each subject to a list of facts. A subject names its owner first, as in `trainer_bridge.export > store`.
Every fact but `required` is something that a program may rely on, so it has to stay. `required` is something that a
program has to do, so it may go, but may not appear on anything that belongs to a released subject.
"""

from pathlib import Path

import yaml

FOLDER = Path(__file__).parent
RELEASES = sorted(path.stem for path in FOLDER.glob("*.yaml"))


def read(version):
    return yaml.load((FOLDER / f"{version}.yaml").read_text(), yaml.CSafeLoader)


def write(version, surface):
    path = FOLDER / f"{version}.yaml"
    text = yaml.safe_dump(surface, default_flow_style=None, sort_keys=False, width=1000)
    with path.open("x") as file:
        file.write(f"# What release {version} offers. `python -m tests.surface` wrote it, and it is never edited.\n")
        file.write(text)
    return path


def breaks(released, today):
    """A sentence for each way in which a program written against `released` could fail on `today`."""
    found = []
    for subject, facts in released.items():
        if subject not in today:
            found.append(f"{subject} is gone.")
            continue
        for fact in facts:
            if fact != "required" and fact not in today[subject]:
                found.append(f"{subject} has lost `{fact}`. It now has: {', '.join(today[subject])}.")
    for subject, facts in today.items():
        owner = subject.rpartition(" > ")[0]
        if "required" in facts and owner in released and "required" not in released.get(subject, ()):
            found.append(f"{subject} is newly required.")
    return found
