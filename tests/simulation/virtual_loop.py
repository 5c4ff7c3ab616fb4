"""An event loop whose clock jumps to the next timer. The same callbacks always run in the same order."""

import asyncio
import collections
import heapq
import itertools


class VirtualLoop(asyncio.AbstractEventLoop):
    """The supervisor uses it as any asyncio loop. The fake world uses `after` and `deliver_at`."""

    def __init__(self):
        self.now = 0.0
        self.errors = []
        self._ready = collections.deque()
        self._timers = []  # of the time, a serial number, the function, its arguments, and who waits for it
        self._serials = itertools.count()
        self._paused_until = 0.0

    def after(self, delay, function, *arguments):
        heapq.heappush(self._timers, (self.now + delay, next(self._serials), function, arguments, "world"))

    def deliver_at(self, time, function, *arguments):
        """For what reaches the supervisor from the network."""
        heapq.heappush(self._timers, (time, next(self._serials), function, arguments, "socket"))

    def pause_supervisor(self, seconds):
        """As SIGSTOP would. On waking, it reads its sockets before its timers fire, as asyncio does."""
        self._paused_until = max(self._paused_until, self.now + seconds)

    def kill_supervisor(self):
        """As SIGKILL would. Its links must be closed first, since its tasks still run their `finally` blocks."""
        for task in asyncio.all_tasks(self):
            task.cancel()
        while self._ready:
            if not (handle := self._ready.popleft())._cancelled:
                handle._run()
        self._timers[:] = sorted(entry for entry in self._timers if entry[4] == "world")
        self._paused_until = 0.0

    def run_until(self, condition, deadline):
        """Whether the condition came to hold before the deadline."""
        ready, timers, held = self._ready, self._timers, []
        while True:
            while ready:
                if not (handle := ready.popleft())._cancelled:
                    handle._run()
            if self.errors:
                raise self.errors[0]
            if held and timers[0][0] >= self._paused_until:
                self.now = self._paused_until
                for entry in sorted(held, key=lambda entry: entry[4] != "socket"):
                    entry[2](*entry[3])
                held.clear()
                continue
            if not held and condition():
                return True
            if not held and timers[0][0] > deadline:
                self.now = max(self.now, deadline)
                return False
            entry = heapq.heappop(timers)
            self.now = max(self.now, entry[0])
            if entry[0] < self._paused_until and entry[4] != "world":
                held.append(entry)
                self.after(self._paused_until - self.now, int)
            else:
                entry[2](*entry[3])

    def time(self):
        return self.now

    def call_soon(self, callback, *arguments, context=None):
        self._ready.append(handle := asyncio.Handle(callback, arguments, self, context))
        return handle

    def call_later(self, delay, callback, *arguments, context=None):
        return self.call_at(self.now + delay, callback, *arguments, context=context)

    def call_at(self, when, callback, *arguments, context=None):
        handle = asyncio.Handle(callback, arguments, self, context)
        heapq.heappush(self._timers, (when, next(self._serials), self._ready.append, (handle,), "timer"))
        return handle

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coroutine, *, name=None, context=None):
        return asyncio.Task(coroutine, loop=self, name=name, context=context)

    def call_exception_handler(self, context):
        self.errors.append(context.get("exception") or RuntimeError(context["message"]))

    def get_debug(self):
        return False
