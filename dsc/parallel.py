"""Task graphs that are independent of any scheduler: dependent tasks, maps and tree reductions.

The numerical code builds its graphs with an `Executor`. `SERIAL_EXECUTOR` runs each task
immediately in the calling thread. A job supplies an executor that runs them on threads or on a
Dask cluster, with identical results.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, cycle, islice, repeat
from typing import Any, Literal, NamedTuple

from dsc.batches import split_into_batches

# Which worker runs a task. "near": one that holds its inputs. "next": the next in round-robin
# order. "free": the first to become available. An integer: the worker with that index.
PlacementHint = Literal["near", "next", "free"] | int

FAN_IN = 8  # inputs of each node of a tree reduction. Changing it changes the rounding of results.
_MAX_GROUP_COUNT = 32  # for the pieces of a large value: more groups would only add messages
PENDING_TASKS_PER_SLOT = 3  # tasks that a map keeps in flight, for each that can run concurrently


class TaskFuture[T]:
    """A handle to a task's result.

    The result stays where it was computed, as long as this handle or a dependent task needs it.
    """

    def result(self) -> T:
        """Wait for the result, and fetch it into this process."""
        raise NotImplementedError

    def wait(self) -> None:
        """Wait for the task to finish, without fetching its result."""
        self.result()

    def prefetch_result(self) -> None:
        """Fetch the result as soon as it exists, so that a worker's failure cannot lose it."""

    def cancel(self) -> None:
        """Cancel the task, unless it has started."""

    def add_done_callback(self, callback: Callable[[], None]) -> None:
        """Call `callback` once the task has finished, possibly from another thread."""
        callback()


@dataclass(eq=False)
class CompletedFuture[T](TaskFuture[T]):
    """A future whose result is already in this process."""

    value: T

    def result(self) -> T:
        return self.value


class _Placeholder(NamedTuple):
    """An argument of a call that is replaced by the result of one of its dependencies."""

    input_index: int


@dataclass(frozen=True, repr=False)
class DeferredCall:
    """A function and its arguments, with placeholders for the results of other tasks."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    @classmethod
    def from_function(
        cls, function: Callable[..., Any], arguments: tuple[Any, ...]
    ) -> tuple[DeferredCall, list[TaskFuture[Any]]]:
        """Return the call, and the futures among `arguments` whose results it depends on."""
        inputs: list[TaskFuture[Any]] = []

        def create_placeholder(future: TaskFuture[Any]) -> _Placeholder:
            inputs.append(future)
            return _Placeholder(len(inputs) - 1)

        if isinstance(function, partial):
            arguments = (*function.args, *arguments)
            function = partial(function.func, **function.keywords)
        return cls(function, _replace_instances(arguments, TaskFuture, create_placeholder)), inputs

    def inline_results(
        self, inputs: list[TaskFuture[Any]], is_remote: Callable[[TaskFuture[Any]], bool]
    ) -> DeferredCall:
        """Return a call that contains the results of the local `inputs`.

        The inputs for which `is_remote` is true keep placeholders, renumbered from 0.
        """
        indices = count()
        replacements = [
            _Placeholder(next(indices)) if is_remote(future) else future.result()
            for future in inputs
        ]
        if next(indices) == len(inputs):
            return self
        return DeferredCall(
            self.function,
            _replace_instances(
                self.arguments,
                _Placeholder,
                lambda placeholder: replacements[placeholder.input_index],
            ),
        )

    def __call__(self, inputs: Sequence[Any], *extra_arguments: Any) -> Any:
        arguments = self.arguments
        if inputs:
            arguments = _replace_instances(
                arguments, _Placeholder, lambda placeholder: inputs[placeholder.input_index]
            )
        return self.function(*arguments, *extra_arguments)


def _replace_instances(value: Any, cls: type, replace: Callable[[Any], Any]) -> Any:
    """Apply `replace` to each instance of `cls` in `value`, recursing into lists and tuples."""
    if isinstance(value, cls):
        return replace(value)
    if type(value) in (list, tuple):
        return type(value)(_replace_instances(element, cls, replace) for element in value)
    return value


class Executor:
    """A builder of task graphs. Calling it maps a function over items, like the built-in `map`.

    A `TaskFuture` may replace any positional argument, including those of a `functools.partial`,
    or any item, alone or inside plain lists and tuples: the function then receives its result.
    A task may run twice, and must not mutate its arguments. Nor may the caller, once they are
    submitted.

    This base class runs each task immediately, in the calling thread.
    """

    @property
    def slot_count(self) -> int:
        """The number of tasks that can run concurrently. Results must never depend on it."""
        return 1

    @property
    def is_large_cluster(self) -> bool:
        """Whether there are so many workers that any single process would be a bottleneck."""
        return False

    def submit_call(
        self, name: str, call: DeferredCall, inputs: list[TaskFuture[Any]], placement: PlacementHint
    ) -> TaskFuture[Any]:
        """Submit the task `name`, which runs `call` on the results of `inputs`."""
        return CompletedFuture(call([future.result() for future in inputs]))

    def scatter_value[T](self, value: T) -> TaskFuture[T]:
        """Send `value` once, for many tasks or maps to read."""
        return CompletedFuture(value)

    def submit[T](self, function: Callable[..., T], *arguments: Any) -> TaskFuture[T]:
        """Submit `function(*arguments)` to a worker that holds its inputs."""
        return self.submit_call(
            get_task_name(function), *DeferredCall.from_function(function, arguments), "near"
        )

    def submit_round_robin[T](self, function: Callable[..., T], *arguments: Any) -> TaskFuture[T]:
        """Submit `function(*arguments)` to the next worker in round-robin order.

        This suits long tasks whose inputs are on only a few workers.
        """
        return self.submit_call(
            get_task_name(function), *DeferredCall.from_function(function, arguments), "next"
        )

    def submit_to_worker[T](
        self, worker_index: int, function: Callable[..., T], *arguments: Any
    ) -> TaskFuture[T]:
        """Submit `function(*arguments)` to the worker `worker_index`, modulo `slot_count`.

        That worker keeps the inputs that it has fetched, for later tasks.
        """
        return self.submit_call(
            get_task_name(function), *DeferredCall.from_function(function, arguments), worker_index
        )

    def map_futures[T](
        self,
        function: Callable[[Any], T],
        items: Iterable[Any],
        has_large_arguments: bool = False,
        placement: PlacementHint = "next",
    ) -> Iterator[TaskFuture[T]]:
        """Yield a future for each item, submitting its task as the iterator advances.

        Parameters
        ----------
        function : called with each item. It is sent to the cluster once.
        items : values or futures.
        has_large_arguments : whether the arguments bound to `function` take tens of megabytes or
            more. The workers of a large cluster then relay them to one another, instead of all
            waiting for the one that has them.
        placement : which worker runs each task. Ignored if the item is a task's result.
        """
        name = get_task_name(function)
        call, shared_inputs = DeferredCall.from_function(function, ())
        call_with_inputs = self.scatter_value(call), shared_inputs
        is_broadcast = has_large_arguments and self.is_large_cluster
        replicas = (
            self._broadcast_value(call_with_inputs) if is_broadcast else repeat(call_with_inputs)
        )
        for item, replica in zip(items, replicas, strict=False):
            item_call, inputs = DeferredCall.from_function(_apply_call, (replica, item))
            follows_inputs = is_broadcast or len(inputs) > 1 + len(shared_inputs)
            yield self.submit_call(name, item_call, inputs, "near" if follows_inputs else placement)

    def _broadcast_value(self, value: Any) -> Iterator[TaskFuture[Any]]:
        """Yield a replica of `value` on each worker, cycling endlessly.

        This is a binomial-tree broadcast: each replica is relayed, so their number doubles.
        """
        replicas: list[TaskFuture[Any]] = []
        for index in range(self.slot_count):
            source = replicas[index - 2 ** (index.bit_length() - 1)] if index else value
            replicas.append(
                self.submit_call("relay", *DeferredCall.from_function(identity, (source,)), "next")
            )
            yield replicas[-1]
        yield from cycle(replicas)

    def __call__[T](
        self,
        function: Callable[[Any], T],
        items: Iterable[Any],
        has_large_arguments: bool = False,
        background: bool = False,
    ) -> Iterator[T]:
        """Return an iterator over `function(item)`, in the order of `items`.

        A window of tasks is submitted now, and the others as results are consumed.

        Parameters
        ----------
        function, items, has_large_arguments : as in `map_futures`.
        background : whether to submit all tasks now. They run while the caller does other
            work, and their results are buffered in this process.
        """
        futures = self.map_futures(function, items, has_large_arguments, "free")
        window: deque[TaskFuture[T]] = deque()

        def fill_window() -> None:
            capacity = (
                None
                if background
                else max(PENDING_TASKS_PER_SLOT * self.slot_count - len(window), 0)
            )
            for future in islice(futures, capacity):
                future.prefetch_result()
                window.append(future)

        def iter_results() -> Iterator[Any]:
            try:
                fill_window()
                yield None
                while window:
                    yield window.popleft().result()
                    fill_window()
            finally:
                for future in window:
                    future.cancel()

        next(results := iter_results())
        return results

    def join_and_replicate[T](
        self, join: Callable[[list[T]], T], pieces: list[TaskFuture[T]], reader_count: int
    ) -> Iterator[TaskFuture[T]]:
        """Return a future of `join(pieces)` for each of `reader_count` tasks (an all-gather).

        `join` must also accept a list of its own results. On a large cluster, each reader gets a
        separate replica, which is fetched from many workers concurrently.
        """
        if not self.is_large_cluster:
            return repeat(self.submit(join, pieces), reader_count)
        groups = self.join_in_groups(join, pieces)
        replicas = [
            self.submit_round_robin(join, groups) for _ in range(min(reader_count, self.slot_count))
        ]
        return islice(cycle(replicas), reader_count)

    def join_in_groups[T](
        self, join: Callable[[list[T]], T], pieces: list[TaskFuture[T]]
    ) -> list[TaskFuture[T]]:
        """Join consecutive `pieces` into fewer, larger ones, for tasks that each fetch them all."""
        groups = split_into_batches(pieces, max(-(-len(pieces) // _MAX_GROUP_COUNT), 4))
        return [self.submit(join, group) for group in groups]

    def map_sum[T](self, function: Callable[[Any], T], items: Iterable[Any]) -> TaskFuture[T]:
        """Sum `function(item)` with `add_terms`, in a tree determined by the number of `items`."""
        return self.reduce_tree(add_terms, self.map_futures(function, items))

    def reduce_tree[T](
        self, combine: Callable[[list[T]], T], futures: Iterable[TaskFuture[T]]
    ) -> TaskFuture[T]:
        """Combine adjacent results, `FAN_IN` at a time, until one remains."""
        levels: list[list[TaskFuture[T]]] = [[]]
        for future in futures:
            levels[0].append(future)
            for depth, level in enumerate(levels):
                if len(level) == FAN_IN:
                    if depth + 1 == len(levels):
                        levels.append([])
                    levels[depth + 1].append(self.submit(combine, level))
                    level.clear()
        carry: list[TaskFuture[T]] = []
        for level in levels:
            group = level + carry
            carry = [self.submit(combine, group)] if len(group) > 1 else group
        if not carry:
            raise ValueError("Cannot reduce an empty sequence of futures.")
        return carry[0]


SERIAL_EXECUTOR = Executor()


@dataclass(frozen=True)
class _MapAdapter(Executor):
    """An executor that delegates maps to `map_function`, and runs single tasks serially."""

    map_function: Callable[..., Iterable[Any]]

    def __call__[T](
        self,
        function: Callable[[Any], T],
        items: Iterable[Any],
        has_large_arguments: bool = False,
        background: bool = False,
    ) -> Iterator[T]:
        call, inputs = DeferredCall.from_function(function, ())
        arguments = (
            _replace_instances(item, TaskFuture, lambda future: future.result()) for item in items
        )
        return iter(self.map_function(partial(call, gather_results(inputs)), arguments))


def as_executor(map_function: Callable[..., Iterable[Any]]) -> Executor:
    """Adapt a function with the signature of the built-in `map`, like `ThreadPoolExecutor.map`."""
    if isinstance(map_function, Executor):
        return map_function
    return SERIAL_EXECUTOR if map_function is map else _MapAdapter(map_function)


def add_terms(terms: list[Any]) -> Any:
    """Add `terms` from left to right. Tuples are added field by field; lists are concatenated."""
    first = terms[0]
    if isinstance(first, tuple):
        fields = [add_terms(list(field)) for field in zip(*terms, strict=True)]
        return tuple(fields) if type(first) is tuple else type(first)(*fields)
    total = first + terms[1] if len(terms) > 1 else first
    for term in terms[2:]:
        total += term
    return total


def gather_results[T](futures: list[TaskFuture[T]]) -> list[T]:
    """Fetch the results of all `futures` concurrently."""
    for future in futures:
        future.prefetch_result()
    return [future.result() for future in futures]


def bind_arguments[T](function: Callable[..., T], *arguments: Any) -> Callable[[Any], T]:
    """Call `functools.partial`, with a type that allows a `TaskFuture` as any argument."""
    return partial(function, *arguments)


def get_task_name(function: Callable[..., Any]) -> str:
    """Return the name of `function`'s tasks in the dashboard and in error messages."""
    function = function.func if isinstance(function, partial) else function
    return getattr(function, "__name__", type(function).__name__)


def identity[T](value: T) -> T:
    """Return `value`. As a task, this stores the value on a worker."""
    return value


def _apply_call(call_with_inputs: tuple[DeferredCall, list[Any]], item: Any) -> Any:
    call, shared_inputs = call_with_inputs
    return call(shared_inputs, item)
