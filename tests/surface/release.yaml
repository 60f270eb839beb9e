# What the user docs of 0.2.0 show. Each release replaces this with what its own docs show.
# Anything that isn't here may change. A line goes only with an upgrade step in the changelog.

# A name that can be imported, with the attributes that it or its instances have.
names:
  gateway: Family register_family CallSyntax CALL_SYNTAXES Call
  gateway.backends: >
    Backend EngineInfo Job Sampling Extras PromptImages OnTokens Generation VersionSpan EngineUnavailable EngineRefused
  gateway.backends.Job: prompt sampling max_tokens stop_ids
  recorder: TokentapeError StoreError
  recorder.Outcome: OPEN COMPLETED TRUNCATED ABORTED
  recorder.Stream: token_ids loss_mask logprobs versions origin purpose turn_ids images replay
  recorder.Trajectory: >
    id group task split group_size group_state retried outcome reason reward rewards turn_rewards untrained created_at
    finished_at sampling options metadata streams turns counters image_bytes
  trainer_bridge: ControlError Exclusion ListedSession TaskScore Comparison
  trainer_bridge.BlockingFeed: take commit set_ahead state delete
  trainer_bridge.BlockingRecorder: >
    connect embedded session group feed sessions trajectory pause resume policy load_weights close
  trainer_bridge.ExportSummary: left_out
  trainer_bridge.FeedBatch: groups skipped position commit
  trainer_bridge.Group: name members left_out
  trainer_bridge.Member: trajectory advantage
  trainer_bridge.OpenGroup: size session
  trainer_bridge.Session: id base_url api_key reward rewards turn_rewards untrained metadata trajectory
  trainer_bridge.Slice: by value kl_k3 stands_out
  trainer_bridge.audit.Audit: tokens mean largest passed worst
  trainer_bridge.audit.Teacher: logprobs
  trainer_bridge.miles: generate post_process_rewards check_reward_spread log_rewards
  trainer_bridge.torch_batches.Batch: input_ids attention_mask loss_mask logprobs advantages weights image_inputs
  trainer_bridge.trl: reward_func

# A function, with arguments that it can be called with. Those that end in `=` are given by name.
calls:
  gateway.Family: name= signs= stop_tokens= reasoning= calls=
  gateway.backends.EngineInfo: kind= model= context_length= logprobs=
  gateway.backends.Generation: ids logprobs ending=
  recorder.read_trajectories: store
  recorder.Trajectory.messages: self stream
  recorder.Trajectory.select: self keep
  trainer_bridge.Feed.commit: self position
  trainer_bridge.Feed.delete: self
  trainer_bridge.Feed.set_ahead: self groups
  trainer_bridge.Feed.state: self
  trainer_bridge.Feed.take: self count wait= max_lag= current_version= needs_spread= scale= reward_function= estimator=
  trainer_bridge.Filter: groups= outcome= min_reward= max_reward= needs_spread= split=
  trainer_bridge.Recorder.connect: url admin_key
  trainer_bridge.Recorder.embedded: model own_engines=
  trainer_bridge.Recorder.feed: self name after=
  trainer_bridge.Recorder.group: self size= feed=
  trainer_bridge.Recorder.load_weights: self source version=
  trainer_bridge.Recorder.pause: self
  trainer_bridge.Recorder.policy: self
  trainer_bridge.Recorder.resume: self version
  trainer_bridge.Recorder.session: self group= time_limit= clock= limit_reward= policy_errors= retry=
  trainer_bridge.Recorder.sessions: self group= task= split= outcome=
  trainer_bridge.Recorder.trajectory: self id
  trainer_bridge.Selection: run= split= task= version=
  trainer_bridge.Session.abort: self reason
  trainer_bridge.Session.truncate: self reason
  trainer_bridge.alarms: figures
  trainer_bridge.audit.audit: store model version= engine= engine_key= dtype= tolerance= device=
  trainer_bridge.audit.load_teacher: model student= engine=
  trainer_bridge.collect_groups: recorder agent tasks group_size= concurrency= retries= progress=
  trainer_bridge.compare_runs: store only baseline pass_at=
  trainer_bridge.export: >
    store output format= rewards= only= scale= side_calls= current_version= max_lag= min_group_size= incomplete=
    reward_function= estimator= final_only= text= reasoning= teacher= teacher_engine= engine_key= skip_damaged=
  trainer_bridge.grpo_groups: trajectories current_version= max_lag= reward_function= estimator=
  trainer_bridge.off_policy_report: scored clip=
  trainer_bridge.recorder_from_env: ""
  trainer_bridge.report: sessions current_version= only= pass_at=
  trainer_bridge.supply_feed: recorder agent tasks feed= group_size= concurrency= retries=
  trainer_bridge.task_scores: store only=
  trainer_bridge.torch_batches.batches: groups rows= pad_id= image_processor=
  trainer_bridge.trl.rollout_func: agent max_failures_in_a_row=

# Words in the modules that can't be imported without their trainer, by a part of the files' names.
words:
  harbor: harbor_agent harbor_tasks POLICY_ERRORS
  tinker: datums
  verl: AgentLoop tokentape_grpo tokentape_left_out largest_stream_only reward_names max_failures_in_a_row

flags:
  audit: --model --version --engine --engine-key --dtype --tolerance --device
  check: --model --engine --backend --engine-key --family --chat-template
  demo: --folder --model
  export: >
    -o --output --format --rewards --scale --group --outcome --min-reward --max-reward --needs-spread --side-calls
    --current-version --max-lag --skip-damaged --split --min-group-size --incomplete --reward-function --estimator
    --final-only --text --reasoning --teacher --teacher-engine --engine-key
  prune: --older-than --committed --uncommitted --unshipped --dry-run --take-over
  report: >
    --json --current-version --logprobs --model --engine --engine-key --clip --run --split --task --version --pass-at
    --pass-reward --by-task --against --against-version
  run: >
    -n --group --reward-command --time-limit --clock --workspace --abort-on-exit --jobs --session --tasks --name
    --retries --logs --harbor --harbor-agent --harbor-config --harbor-reward --url --admin-key --model --engine --store
  serve: >
    --model --engine --backend --store --shard --take-over --fsync --archive --host --port --advertise --admin-key
    --session-header --workers --ray --session-defaults --family --chat-template --context-length --engine-key --labels
    --engine-timeout --engine-patience --keep-alive --drain-timeout --max-open-sessions --max-running-turns
    --max-body-mib --log-format --device --dtype --seed
  show: --turn
  view: --host --port --admin-key

# A control route, with the fields that it takes and gives, at any depth.
routes:
  POST /sessions: >
    id group group_size task split metadata policy_models start_from session turn sampling temperature top_p top_k min_p
    max_tokens stop stop_token_ids frequency_penalty presence_penalty repetition_penalty logit_bias max_stream_tokens
    max_response_tokens allow overrides delivery template_args history on_drift on_edit forced_tools compaction
    threshold summary_tokens keep_steps max_compactions prompt loop_guard longest_ngram repeats min_tokens
    on_version_change max_resumes adapter routed_experts kept_tokens top_p_sets top_logprobs idle_timeout clock
    base_url api_key
  POST /sessions/{}/finish: >
    reward rewards turn_rewards untrained metadata outcome reason agent_failed hit_limit interrupted retry id
  GET /sessions/{}: ""
  GET /sessions/{}/images/{}: ""
  GET /sessions/{}/clock: uncharged_seconds is_stopped
  GET /sessions: group task split outcome limit after sessions next
  DELETE /sessions/{}: ""
  POST /feeds/{}/take: >
    count after wait max_lag current_version needs_spread groups name members session_id reward advantage aborted
    skipped position
  POST /feeds/{}/commit: position
  PUT /feeds/{}: ahead
  GET /feeds/{}: name position backlog begun ahead
  DELETE /feeds/{}: ""
  POST /groups: name size split idle_timeout feed wait begun
  POST /groups/close: name
  POST /owners/{}/heartbeat: ""
  POST /policy/pause: wait timeout
  POST /policy/resume: version check
  POST /policy/weights: path version
  GET /policy: paused paused_seconds running version failed engines
  POST /engines: url backend api_key labels
  DELETE /engines: url
  GET /live: ""
  GET /health: ""
  GET /ready: ""

metrics: >
  turns_total sampled_tokens_total prompt_tokens_total cached_prompt_tokens_total events_total finished_sessions_total
  engine_seconds gateway_seconds event_loop_lag_seconds feed_backlog feed_skipped_groups_total open_sessions
  running_turns paused archive_backlog_sessions archive_backlog_seconds archive_failures_total

# The examples, which tests/test_docs.py runs beside those of today's docs.
commands: |
  tokentape report tape
  tokentape export tape -o groups.parquet
  tokentape export s3://bucket/run-7 -o groups.parquet
  tokentape report s3://bucket/run-7
  tokentape run --model Qwen/Qwen3-8B --engine http://127.0.0.1:30000 \
      --tasks tasks.jsonl --name base -n 4 --jobs 8 --workspace ./repo --time-limit 900 --reward-command ./score.sh \
      -- mini -y --exit-immediately -m openai/policy -t '{prompt}'
  tokentape report tape --run base --pass-at 1,4 --by-task
  tokentape export tape --group 'base/*' -o base.parquet
  tokentape report tape --run tuned --against base --pass-at 1,4
  tokentape report tape --split eval --version 200 --against-version 100
  tokentape run --group fix-bug -n 8 --workspace ./repo --jobs 4 --time-limit 900 \
      --reward-command 'pytest -q >&2 && echo 1 || echo 0' -- mini -y --exit-immediately -m openai/policy -t "Fix the bug."
  tokentape prune tape --older-than 7d
  tokentape prune /shared/tape --older-than 7d --take-over
  tokentape export tape -o groups.parquet --reward-function rewards:with_length_penalty --estimator leave_one_out
  tokentape show tape SESSION_ID
  tokentape show tape SESSION_ID --turn 7
  tokentape export tape -o groups.parquet --current-version 12 --max-lag 2

programs:
  README.md: |
    from openai import OpenAI

    from trainer_bridge import BlockingRecorder

    question = {"role": "user", "content": "What is the capital of Norway?"}
    with BlockingRecorder.connect("http://127.0.0.1:8400") as recorder, recorder.group(size=4) as group:
        for _ in range(4):
            with group.session(sampling={"max_tokens": 16}) as session:
                client = OpenAI(base_url=session.base_url, api_key=session.api_key)
                reply = client.chat.completions.create(model="policy", messages=[question])
                session.reward = float("Oslo" in reply.choices[0].message.content)

  asynchronous.md: |
    import asyncio

    from openai import AsyncOpenAI

    from trainer_bridge import Recorder


    async def produce(recorder):
        async with recorder.group(size=4, task="capitals", feed="trainer", sampling={"max_tokens": 8}) as group:
            for _ in range(group.size):
                async with (
                    group.session() as session,
                    AsyncOpenAI(base_url=session.base_url, api_key=session.api_key) as ai,
                ):
                    question = {"role": "user", "content": "What is the capital of Norway?"}
                    answer = await ai.chat.completions.create(model="policy", messages=[question])
                    session.reward = float("Oslo" in answer.choices[0].message.content)


    async def train(recorder, checkpoint):
        feed = recorder.feed("trainer", after=checkpoint.get("feed"))
        batch = await feed.take(1, max_lag=2)  # This waits for a complete group.
        print([member.advantage for member in batch.groups[0].members])  # Train on batch.groups here.
        checkpoint["feed"] = batch.position  # Save it together with the weights.
        await batch.commit()


    async def main():
        async with Recorder.connect("http://127.0.0.1:8400") as recorder:
            await asyncio.gather(produce(recorder), train(recorder, checkpoint={}))


    asyncio.run(main())

  data.md: |
    from recorder import read_trajectories
    from trainer_bridge import export, grpo_groups

    for group in grpo_groups(read_trajectories("tape")):
        for member in group.members:
            for stream in member.trajectory.streams:
                print(group.name, member.advantage, stream.token_ids[stream.loss_mask == 1])

    print(export("tape", "groups.jsonl").left_out)

  datasets.md: |
    from trainer_bridge import Selection, compare_runs, report, task_scores

    print(report("tape", only=Selection(split="train"), pass_at=[1, 4]))
    print(task_scores("tape", only=Selection(run="tuned")))
    print(compare_runs("tape", Selection(run="tuned"), Selection(run="base"), pass_at=[1]))

  engines.md: |
    from trainer_bridge.audit import audit

    result = audit("tape", "HuggingFaceTB/SmolLM2-135M-Instruct")
    print(result.tokens, result.mean, result.largest)
    assert result.passed, result.worst

  models.md: |
    from gateway import CALL_SYNTAXES, Family, register_family

    MINE = Family(
        name="mine",
        signs=("<|my_turn|>",),  # text by which its template is recognised
        stop_tokens=("<|my_end|>",),
        reasoning=("<think>", "</think>"),
        calls=CALL_SYNTAXES["hermes"],  # or qwen_xml, glm, deepseek, dsml, kimi, or a CallSyntax of your own
    )
    register_family(MINE)  # for gateways in this process

  signals.md: |
    from openai import OpenAI

    from trainer_bridge import BlockingRecorder

    MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
    QUESTION = [{"role": "user", "content": "Name a colour."}]
    recorder = BlockingRecorder.connect("http://127.0.0.1:8400")


    def ask(session, messages, model="policy"):
        client = OpenAI(base_url=session.base_url, api_key=session.api_key)
        return client.chat.completions.create(model=model, messages=messages, max_tokens=8)

    with recorder.session() as source:
        first = ask(source, QUESTION)
        history = [*QUESTION, first.choices[0].message, {"role": "user", "content": "Another?"}]
        second = ask(source, history)
        source.reward = 1.0
        source.rewards = {"correct": 1.0, "polite": 0.5}
        source.turn_rewards = {second.id: 0.25}
        source.untrained = [first.id]

    assert source.trajectory.streams[0].loss_mask.sum() == second.usage.completion_tokens

    from trainer_bridge import grpo_groups


    def with_length_penalty(session):
        trained_tokens = sum(int(stream.loss_mask.sum()) for stream in session.streams)
        return session.reward - 0.01 * trained_tokens


    (group,) = grpo_groups([source.trajectory], reward_function=with_length_penalty, estimator="leave_one_out")
    assert group.members[0].trajectory.reward < 1

    with recorder.session(policy_models=["policy"]) as session:
        answer = ask(session, QUESTION).choices[0].message.content
        verdict = ask(session, [{"role": "user", "content": f"Is this a colour? {answer}"}], model="judge")
        session.reward = float("Yes" in verdict.choices[0].message.content)

    assert [stream.purpose for stream in session.trajectory.streams] == ["main", "helper"]

    with recorder.group(size=2, start_from={"session": source.id, "turn": first.id}) as branches:
        for reward in (0.0, 1.0):
            with branches.session() as branch:
                ask(branch, history)
                branch.reward = reward

    start = source.trajectory.turns[1].start
    assert (branch.trajectory.streams[0].token_ids[:start] == source.trajectory.streams[0].token_ids[:start]).all()

    from trainer_bridge.audit import load_teacher

    with load_teacher(MODEL, student=MODEL) as teacher:
        (teacher_logprobs,) = teacher.logprobs(branch.trajectory)

    assert abs(teacher_logprobs - branch.trajectory.streams[0].logprobs).max() < 1e-3

    import json
    from pathlib import Path

    from trainer_bridge import export

    export("tape", "sessions.jsonl", format="sessions")  # One row for each session, aborted ones too.
    export("tape", "streams.jsonl", text=True)  # Each stream and each turn as text.
    export("tape", "sft.jsonl", format="sft", final_only=True, reasoning=True)

    rows = [json.loads(line) for line in Path("sessions.jsonl").read_text().splitlines()]
    assert {"correct": 1.0, "polite": 0.5} in [row["rewards"] for row in rows]
    assert [message["role"] for message in source.trajectory.messages()] == ["user", "assistant", "user", "assistant"]
    recorder.close()

  trainers.md: |
    from openai import AsyncOpenAI


    async def agent(session, task):
        async with AsyncOpenAI(base_url=session.base_url, api_key=session.api_key) as client:
            answer = await client.chat.completions.create(model="policy", messages=task["prompt"])
        return float(task["label"] in answer.choices[0].message.content)

    import asyncio

    from trainer_bridge import Recorder, collect_groups, grpo_groups

    task = {"prompt": [{"role": "user", "content": "What is the capital of Norway?"}], "label": "Oslo"}


    async def main():
        async with Recorder.connect("http://127.0.0.1:8400") as recorder:
            async with recorder.session(group="task-17", sampling={"max_tokens": 16}) as session:
                session.reward = await agent(session, task)
            print(grpo_groups([session.trajectory]))

            for group in await collect_groups(recorder, agent, [task], group_size=4, sampling={"max_tokens": 16}):
                print([member.advantage for member in group.members])


    asyncio.run(main())

  tutorial.md: |
    from openai import AsyncOpenAI


    async def agent(session, task):
        async with AsyncOpenAI(base_url=session.base_url, api_key=session.api_key) as client:
            question = {"role": "user", "content": task["question"]}
            reply = await client.chat.completions.create(model="policy", messages=[question])
        return float(task["answer"] in reply.choices[0].message.content)


    TASKS = [
        {"question": "What is the capital of Norway?", "answer": "Oslo"},
        {"question": "What is 3 + 4?", "answer": "7"},
    ]

    from trainer_bridge import Recorder, collect_groups

    MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


    async def record(recorder):
        groups = await collect_groups(recorder, agent, TASKS, group_size=4, sampling={"max_tokens": 12})
        for group in groups:
            for member in group.members:
                (stream,) = member.trajectory.streams
                sampled_ids = stream.token_ids[stream.loss_mask == 1]
                print(member.trajectory.reward, round(member.advantage, 2), sampled_ids)
        return groups

    import torch
    from transformers import AutoModelForCausalLM

    from trainer_bridge.torch_batches import batches

    network = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    optimizer = torch.optim.SGD(network.parameters(), lr=1e-3)


    def learn(groups):
        for batch in batches(groups):
            logits = network(batch.input_ids[:, :-1], batch.attention_mask[:, :-1]).logits
            logprobs = logits.log_softmax(-1).gather(-1, batch.input_ids[:, 1:, None])[..., 0]
            ratio = (logprobs - batch.logprobs[:, 1:]).exp()
            loss = -(batch.weights[:, 1:] * batch.advantages[:, 1:] * ratio).sum()
            loss.backward()
            print("Largest distance of a ratio from 1:", float((ratio.detach() - 1)[batch.loss_mask[:, 1:]].abs().max()))
        optimizer.step()
        optimizer.zero_grad()

    import asyncio


    async def main():
        async with Recorder.embedded(MODEL, store="tutorial-tape", device="cpu") as recorder:
            learn(await record(recorder))
            await recorder.load_weights(network.state_dict(), version=1)


    asyncio.run(main())

  watching.md: |
    from recorder import read_trajectories
    from trainer_bridge import alarms, report

    figures = report(read_trajectories("tape"), current_version=0)  # Or one step's trajectories, or a store's path.
    print(figures["reward_mean"], alarms(figures))

    from trainer_bridge import off_policy_report

    scored = [(session, [stream.logprobs - 0.01 for stream in session.streams]) for session in read_trajectories("tape")]
    for part in off_policy_report(scored, clip=2.0):
        print(part.by, part.value, part.kl_k3, part.stands_out)
