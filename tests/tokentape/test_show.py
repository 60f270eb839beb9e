"""`tokentape show`."""

import pytest

from tests.support.models import ROOT
from tests.support.processes import tokentape, tokentape_in_process
from tests.support.rig import user
from tests.support.stores import record_a_group


async def test_a_session_is_printed_with_its_streams_and_the_cause_of_its_fork(rig):
    await record_a_group(rig)
    printed = tokentape_in_process("show", rig.store, "forked").stdout
    for expected in ("Session forked: completed", "advantage  +0.7071", "(--turn 2)", "[-a.txt-]{+nothing+}"):
        assert expected in printed
    other = tokentape_in_process("show", rig.store, "forked", "--turn", "2").stdout
    assert ("\n  a.txt\n" in other, "nothing" in other) == (True, False)
    assert "not trained: aborted" in tokentape_in_process("show", rig.store, "lost").stdout


async def test_a_session_that_sampled_nothing_is_printed_with_its_settings_and_whole_reason(rig):
    agent = await rig.session(on_edit="ignore")
    await agent.finish(outcome="aborted", reason="It broke:\nno disk")
    printed = tokentape_in_process("show", rig.store, agent.id, "--turn", "last").stdout
    assert all(each in printed for each in ('"on_edit": "ignore"', "Reason\n  It broke:\n  no disk\n"))


async def test_what_others_wrote_can_neither_steer_the_terminal_nor_pass_for_a_heading(rig):
    text = "[bold]\x1b[2J\r\x9b1m\nassistant (turn 9)"
    rig.engine.say(text)
    agent = await rig.session(task=text, metadata={text: text})
    await agent.chat([user(text)])
    await agent.finish(reason=text, rewards={text: 1})
    printed = tokentape_in_process("show", rig.store, agent.id).stdout
    assert printed.replace("\n", "").isprintable()
    assert (printed.count("\nassistant"), printed.count("[bold]")) == (1, 7)


@pytest.mark.slow
def test_an_archive_is_read_and_an_unknown_session_is_named():
    done = tokentape("show", ROOT / "tests/stores/archive-1/archive", "nobody")
    assert (done.returncode, done.stderr.strip()) == (1, "Error: There is no session 'nobody'.")
    assert "a.txt" in tokentape("show", ROOT / "tests/stores/archive-1/archive", "forked").stdout
