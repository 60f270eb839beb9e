from pathlib import Path

import yaml

RELEASE = yaml.safe_load(Path(__file__).with_name("release.yaml").read_text())
