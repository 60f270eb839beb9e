"""python -m tests.fuzz chat|responses|messages|parsers [libFuzzer's flags]"""

import sys

import atheris

with atheris.instrument_imports(include=["gateway", "recorder"]):
    from tests.fuzz import targets
    from tests.support.models import ROOT

name, *flags = sys.argv[1:]
target = targets.Parsers() if name == "parsers" else targets.Api(name)
corpus = ROOT / ".cache" / "fuzz" / name
corpus.mkdir(parents=True, exist_ok=True)
for number, seed in enumerate(target.seeds):
    (corpus / f"seed-{number}").write_bytes(seed)
arguments = [
    name,
    str(corpus),
    f"-artifact_prefix={corpus}-",
    "-timeout=10",
    "-max_len=8192",
    "-seed=1",
    "-verbosity=0",
]
atheris.Setup(
    [*arguments, "-print_final_stats=1", *flags],
    target.run,
    custom_mutator=lambda data, size, seed: target.mutate(data, seed) or atheris.Mutate(data, size),
)
atheris.Fuzz()
