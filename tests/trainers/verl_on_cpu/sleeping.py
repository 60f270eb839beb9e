"""How verl's SGLang server gives its memory up between rollouts."""

from contextlib import contextmanager


class Sleeping:
    """SGLang asserts that it is idle when its memory is released, and a call that comes after that kills it."""

    calls = 0
    is_asleep = False

    @contextmanager
    def running_call(self):
        assert not self.is_asleep, "A call has reached a server that is asleep."
        self.calls += 1
        try:
            yield
        finally:
            self.calls -= 1

    async def sleep(self):
        assert not self.calls, "The server is put to sleep while a call is running."
        self.is_asleep = True

    async def wake_up(self):
        self.is_asleep = False

    release_kv_cache = sleep
    resume_kv_cache = wake_up
