"""A second start uses the tokenizer that the first one prepared, and never one that is stale or damaged."""

from dataclasses import replace

import pytest

from gateway.templates import vocabulary
from gateway.templates.codec import FastCodec
from gateway.templates.prepared import prepared_path
from gateway.templates.vocabulary import Vocabulary
from tests.support.models import tiny

QUOTED = "a <|im_end|> b"


@pytest.fixture
def path(tmp_path):
    path = prepared_path(tmp_path, tiny().files)
    Vocabulary(tiny().files, path).speed_up()
    return path


def test_another_process_gets_the_same_ids_and_its_own_guards_without_loading_tokenizers(path, monkeypatch):
    first = tiny().vocabulary
    expected = first.encode(first.guard(QUOTED) + QUOTED).tolist()
    monkeypatch.setattr(vocabulary, "_MARK", "0123456789abcdef")
    monkeypatch.setattr(vocabulary, "_load_tokenizer", lambda _: pytest.fail("The tokenizer was loaded."))
    second = Vocabulary(tiny().files, path)
    second.speed_up()
    assert second.encode(second.guard(QUOTED) + QUOTED).tolist() == expected
    assert (second.added, second.size) == (first.added, first.size)


def test_a_damaged_copy_is_made_again(path):
    path.write_bytes(path.read_bytes().replace(b"im_end", b"im_and"))
    again = Vocabulary(tiny().files, path)
    assert "<|im_end|>" in again.added
    again.speed_up()
    assert isinstance(Vocabulary(tiny().files, path).codec, FastCodec)


def test_other_files_have_another_copy(path, tmp_path):
    files = tiny().files
    assert prepared_path(tmp_path, replace(files, tokenizer_json=files.tokenizer_json + b" ")) != path
    assert prepared_path(tmp_path, replace(files, tokenizer_config={})) != path
