"""The scheduler's own CPU time for a turn, with many sessions open. Engines answer at once, and histories grow."""

import random
import time

import numpy as np

from gateway.scheduler.admission import Admission
from gateway.scheduler.ledger import Cache

FIRST, ADDED, TURNS = 3500, 1300, 30


def microseconds(sessions, engines, overload):
    """Each round, every session without a call asks for one, and those that were granted end."""
    size = round(sessions * TURNS * ADDED / overload / engines)
    caches = [Cache(str(number), None, size) for number in range(engines)]
    admission, chance = Admission(lambda: caches), random.Random(0)
    ids = np.arange(sessions + FIRST + TURNS * ADDED, dtype=np.int32)
    taken, tickets = dict.fromkeys(range(sessions), 0), {}
    began = time.process_time()
    while taken:
        for number in [each for each in taken if each not in tickets]:
            group = number // 8
            prompt = ids[group : group + FIRST + taken[number] * ADDED]
            tickets[number] = admission.ask_to_call(admission.session(str(number), str(group)), prompt, True, 3600)
        running = [number for number, ticket in tickets.items() if ticket.granted.done()]
        for number in chance.sample(running, max(1, len(running) // 2)):
            ticket = tickets.pop(number)
            admission.place(ticket, caches)
            admission.note_answer(ticket, ticket.history.tokens + 200, ticket.read_before, "", 3)
            admission.leave(ticket)
            taken[number] += 1
            if taken[number] == TURNS:
                del taken[number]
                admission.release(str(number))
    return (time.process_time() - began) / (sessions * TURNS) * 1e6


async def main():
    for sessions, engines, overload in [(128, 1, 0.5), (128, 1, 6), (10_000, 1, 6), (10_000, 64, 0.5), (10_000, 64, 6)]:
        cost = microseconds(sessions, engines, overload)
        print(f"{sessions:,} sessions on {engines} engines, at {overload} times the cache: {cost:.0f} µs a turn")
