"""A hook for Schemathesis. A long poll waits as long as it is asked to, which mustn't be taken for a hang."""

import schemathesis

LONGEST_SECONDS = 0.05


@schemathesis.hook
def before_call(context, case, kwargs):
    wait = case.body.get("wait") if isinstance(case.body, dict) else None
    if type(wait) in (int, float) and wait > LONGEST_SECONDS:
        case.body["wait"] = LONGEST_SECONDS
