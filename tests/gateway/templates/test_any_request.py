"""Any request that its API allows is served on any template that passes `check`, and the model's own calls are read.

These are the families whose templates come with the test material. make test-templates has the others, and more seeds.
"""

import pytest

from gateway.templates.checks import check_template
from tests.support.any_request import assert_reads_its_own_values, assert_serves_any_request
from tests.support.families import CASES
from tests.support.models import material, template_path
from tests.support.rig import TOOLS, assistant, call, results, user
from tests.support.stand_ins import stand_in_model

NAMES = """qwen2_5 qwen3 qwen3_coder_v2 qwen3_6 glm5_3 deepseekv3_v5 deepseekv4_1_flash llama3_1 gptoss gemma4_v10
    inkling mistral_medium_3_5 mistral_nemo muse_glimmer minicpm5 lfm2 lfm2_2_5 lfm2_2_5_v4 olmo3_instruct
    smollm2 gemma"""
MINIMAX = material("miles-tito-tokenizers", "miles_tito_tokenizers/templates/minimax_m27_fixed.jinja")
TEMPLATES = [*map(template_path, NAMES.split()), CASES["kimi_k25_fixed"].path, MINIMAX]
SYSTEM = {"role": "system", "content": "Summary: two files."}


@pytest.mark.slow
@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
async def test_a_template_that_passes_check_serves_any_request_and_has_its_values_read_back(path, tmp_path):
    model = stand_in_model(path)
    assert [finding for finding in check_template(model) if finding.status == "failed"] == []
    await assert_serves_any_request(model, tmp_path / "requests", seeds=range(9))
    await assert_reads_its_own_values(model, tmp_path / "values")


@pytest.mark.parametrize(
    ("template", "messages", "ending"),
    [
        (
            "qwen3_6",
            [SYSTEM],
            "two files.<|im_end|>\n<|im_start|>user\nGo on.<|im_end|>\n<|im_start|>assistant\n<think>\n",
        ),
        ("mistral_medium_3_5", [assistant("Hello."), user("Hi.")], "[INST]Go on.[/INST]Hello.</s>[INST]Hi.[/INST]"),
        ("mistral_medium_3_5", [user("Hi."), assistant("Hello.")], "[INST]Hi.[/INST]Hello.</s>[INST]Go on.[/INST]"),
    ],
    ids=["no user", "the assistant first", "the assistant last"],
)
async def test_only_what_the_template_cannot_do_without_is_added_and_it_is_counted(start, template, messages, ending):
    rig = await start(model=stand_in_model(template_path(template)))
    agent = await rig.session()
    rig.engine.then("Done.</s>")
    await agent.chat(messages)
    assert (rig.engine.prompt_text().endswith(ending), await agent.counters()) == (True, {"prompt_rewritten": 1})


async def test_a_tool_that_the_template_fails_on_keeps_its_schema_and_changes_no_other(start):
    rig = await start(model=CASES["gptoss"].model)
    agent = await rig.session()
    levels = {"type": "object", "properties": {"level": {"type": "integer", "enum": [1, 2], "default": 1}}}
    odd = [{"name": "undescribed"}, {"name": "zoom", "description": "Zoom.", "parameters": levels}]
    await agent.chat([user("Go.")], tools=[*TOOLS, *({"type": "function", "function": tool} for tool in odd)])
    prompt = rig.engine.prompt_text()
    assert "// Run a command.\ntype bash = (_: {\ncmd: string,\nn?: number,\n}) => any;" in prompt
    assert "// \ntype undescribed = () => any;" in prompt
    assert '"enum": [1, 2], "default": 1}}}\ntype zoom = (_: {\nlevel?: number,\n}) => any;' in prompt


async def test_a_template_that_knows_no_tools_serves_an_agent_in_one_stream(start):
    rig = await start(model=stand_in_model(template_path("gemma")))
    agent = await rig.session()
    rig.engine.then(call() + "<end_of_turn>")
    reply = await agent.chat([user("Go.")], tools=TOOLS)
    await agent.chat([user("Go."), reply, *results(reply)], tools=TOOLS)
    assert "Run a command." in rig.engine.prompt_text(0)
    assert (
        f"{call()}<end_of_turn>\n<start_of_turn>user\n<tool_response>\nok\n</tool_response>" in rig.engine.prompt_text()
    )
    assert await agent.origins() == ["first"]
    await rig.check()
