"""python -m tests.fuzz chat|responses|messages|parsers|image-files|image-bodies [libFuzzer's flags]"""

import sys

import atheris

with atheris.instrument_imports(include=["gateway", "recorder", "PIL"]):
    import PIL.Image

    from tests.fuzz import images, targets
    from tests.support.models import ROOT

    PIL.Image.init()  # Its decoders are imported only when they are first needed.

name, *flags = sys.argv[1:]
others = {"parsers": targets.Parsers, "image-files": images.ImageFiles, "image-bodies": images.ImageBodies}
target = others[name]() if name in others else targets.Api(name)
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
