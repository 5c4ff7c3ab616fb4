"""Which calls `elastic_fsm.jit` can keep, and that it gives what `jax.jit` gives. Each attempt is a `Worker` here."""

import contextlib
import dataclasses
import functools
import logging
import queue
import threading
import types
import typing

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax._src import config
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import elastic_fsm
from elastic_fsm.rpc import program_messages as wire
from elastic_fsm.rpc.file_messages import KeepFiles, WithFiles
from elastic_fsm.training.programs import function as kept_function
from elastic_fsm.training.programs.kept import KeptPrograms

BY_ROW = PartitionSpec(("slice", "device"))


class Worker:
    """One attempt's programs, with the test in the supervisor's place."""

    def __init__(self, offered=()):
        self.sent = queue.SimpleQueue()
        self.programs = KeptPrograms(self.sent.put, rank=0, workers=1)
        if offered:
            offer = wire.ProgramsOffered(may_run_unchecked=True)
            names, files = zip(*((kept.names[0], kept.files[0]) for kept in offered), strict=True)
            self.programs.on_offer(WithFiles(names, files, offer), offer)

    def __enter__(self):
        jax.clear_caches()
        kept_function._lookalikes.clear()
        self.programs.start()
        return self

    def __exit__(self, *error):
        self.programs.stop()

    def next_message(self):
        self.programs.checks.after_steps()
        return self.sent.get(timeout=60)

    def next_program(self):
        while not isinstance(message := self.next_message(), KeepFiles):
            assert message == wire.ProgramsAgree()
        return message

    def verdict(self):
        assert isinstance(self.next_message(), wire.RunningUnchecked)
        return self.next_message()


def jit(function, **options):
    return kept_function.KeptFunction(function, options)


def keep(function, *args, options=None, **kwargs):
    with Worker() as worker:
        jit(function, **options or {})(*args, **kwargs)
        return worker.next_program()


def mesh(axis_type=AxisType.Auto, shape=(2, -1)):
    return Mesh(np.array(jax.devices()).reshape(shape), ("slice", "device"), axis_types=(axis_type,) * 2)


def rows(on, spec=BY_ROW):
    return jax.device_put(np.arange(32, dtype=np.float32).reshape(8, 4), NamedSharding(on, spec))


def facts(tree):
    def of(leaf):
        data = jax.random.key_data(leaf) if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf
        return jax.typeof(leaf), leaf.sharding, leaf.committed, np.asarray(data).tobytes()

    leaves, structure = jax.tree.flatten(tree)
    return structure, list(map(of, leaves))


class Metrics(typing.NamedTuple):
    loss: jax.Array
    rest: dict


@functools.partial(jax.tree_util.register_dataclass, data_fields=["params", "moments"], meta_fields=["optimizer"])
@dataclasses.dataclass
class TrainState:
    params: jax.Array
    moments: object
    optimizer: object


def adam_step(state, batch):
    updates, moments = state.optimizer.update(state.params * batch, state.moments)
    return TrainState(state.params + updates, moments, state.optimizer), Metrics(
        updates.sum(), {"none": None, "a": [1]}
    )


def adam_case():
    optimizer, params = optax.adam(0.1), rows(mesh())
    return (
        adam_step,
        {"donate_argnums": 0},
        lambda: ((TrainState(p := params + 0, optimizer.init(p), optimizer), 2.0), {}),
    )


def nnx_case():
    nnx = pytest.importorskip("flax.nnx")
    graph, state = nnx.split(nnx.Linear(4, 4, rngs=nnx.Rngs(0)))

    def step(state, x):
        gradients = nnx.grad(lambda model: model(x).sum())(nnx.merge(graph, state))
        return jax.tree.map(jnp.subtract, state, gradients), gradients

    return step, {}, lambda: ((state, np.ones((2, 4), np.float32)), {})


def closure_case():
    table, mask = jnp.arange(4096, dtype=jnp.bfloat16), np.tri(64, 64, dtype=np.float64)
    return lambda x: (x * table.reshape(64, 64) * mask).sum(0), {}, lambda: ((2.0,), {})


def sharded_case():
    given = NamedSharding(mesh(), BY_ROW)
    options = {"in_shardings": given, "out_shardings": NamedSharding(mesh(), PartitionSpec(None, "slice"))}
    return lambda x: x * 2, options, lambda: ((np.ones((8, 4), np.float32),), {})


CASES = {
    "one device": lambda: (lambda x: x + 1, {}, lambda: ((jnp.ones(3),), {})),
    "unused and weakly typed": lambda: (lambda a, b, c: (c * 2, 1.5), {}, lambda: ((jnp.ones(2), 1, 2.0), {})),
    "keys and bfloat16": lambda: (
        lambda key: (jax.random.split(key), jax.random.normal(key, (2,), jnp.bfloat16)),
        {},
        lambda: ((jax.random.key(3),), {}),
    ),
    "a new key": lambda: (jax.random.key, {}, lambda: ((3,), {})),
    "static": lambda: (
        lambda n, x, mode, y: x[:n] + y if mode == "add" else x,
        {"static_argnames": ("n", "mode")},
        lambda: ((2, jnp.ones(3)), {"y": 1, "mode": "add"}),
    ),
    "an argument returned": lambda: (lambda x, y: (x, x, y + 1), {}, lambda: ((rows(mesh()), rows(mesh())), {})),
    "a state that holds functions": adam_case,
    "nnx": nnx_case,
    "closed-over arrays": closure_case,
    "given shardings": sharded_case,
}


@pytest.mark.parametrize("has_mesh", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_a_kept_program_gives_what_jax_jit_gives_without_a_trace_on_the_calling_thread(case, has_mesh):
    with jax.set_mesh(mesh()) if has_mesh else contextlib.nullcontext():
        assert_is_kept(*CASES[case]())


def test_a_program_on_explicit_axes_is_kept():
    with jax.set_mesh(explicit := mesh(AxisType.Explicit)):
        assert_is_kept(lambda x: (x * 2, x.sum()), {}, lambda: ((rows(explicit),), {}))


def assert_is_kept(function, options, arguments):
    threads = []

    @functools.wraps(function)
    def traced(*args, **kwargs):
        threads.append(threading.current_thread())
        return function(*args, **kwargs)

    def call(jitted):
        args, kwargs = arguments()
        return facts(jitted(*args, **kwargs)), [getattr(leaf, "is_deleted", bool)() for leaf in jax.tree.leaves(args)]

    expected = call(jax.jit(function, **options))
    with Worker() as worker:
        assert call(jit(traced, **options)) == expected
        kept = worker.next_message()
    assert len(threads) == 1
    with Worker([kept]) as worker:
        again = jit(traced, **options)
        assert call(again) == expected
        assert worker.verdict() == wire.ProgramsAgree()
        assert call(again) == expected
    assert len(threads) == 2
    assert threads[1] is not threading.current_thread()


def test_a_sharding_that_is_only_spelt_differently_finds_the_program():
    def double(x):
        return x * 2

    thin = mesh(shape=(-1, 1))
    kept = keep(double, rows(thin, PartitionSpec("slice", None)))
    with Worker([kept]) as worker:
        assert np.array_equal(jit(double)(rows(thin)), rows(thin) * 2)
        assert worker.verdict() == wire.ProgramsAgree()


def test_a_program_that_came_from_the_compile_cache_is_kept_whole(tmp_path):
    def wave(x):
        return jnp.sin(x).sum() + 1

    with config.compilation_cache_dir(str(tmp_path)), config.persistent_cache_min_compile_time_secs(0):
        compilation_cache.reset_cache()
        expected = jax.jit(wave)(np.ones(3))
        assert any(tmp_path.iterdir())
        kept = keep(wave, np.ones(3))
    compilation_cache.reset_cache()
    with Worker([kept]) as worker:
        assert jit(wave)(np.ones(3)) == expected
        assert worker.verdict() == wire.ProgramsAgree()


def scaled_by(scale):
    settings = {"scale": scale}
    return lambda x: x * settings["scale"]


@pytest.mark.parametrize(
    ("before", "after"),
    [(2.0, 3.0), (np.zeros(10_000), np.eye(1, 10_000, 5_000)[0]), (jnp.zeros(10_000), jnp.zeros(10_000).at[7].set(1))],
    ids=["constant", "numpy", "jax"],
)
def test_a_changed_closure_is_found(before, after):
    with Worker([keep(scaled_by(before), 1.0)]) as worker:
        jit(scaled_by(after))(1.0)
        assert isinstance(worker.verdict(), wire.ProgramDiffers)


def test_a_changed_name_among_the_results_is_found():
    def named(*names):
        return lambda x: Metrics(x, {}) if names[0] else (x, {})

    with Worker([keep(named(True), 1.0)]) as worker:
        jit(named(False))(1.0)
        assert isinstance(worker.verdict(), wire.ProgramDiffers)


def test_a_trace_that_raises_counts_as_a_difference():
    with Worker([keep(scaled_by(2.0), 1.0)]) as worker:
        jit(scaled_by("two"))(1.0)
        assert "TypeError" in worker.verdict().reason


@pytest.mark.parametrize(
    "change",
    [
        lambda: jax.default_matmul_precision("highest"),
        lambda: jax.numpy_rank_promotion("raise"),
        lambda: jax.set_mesh(mesh()),
    ],
)
def test_a_changed_flag_means_a_new_trace(change):
    with Worker([keep(scaled_by(2.0), 1.0)]) as worker, change():
        assert jit(scaled_by(3.0))(1.0) == 3.0
        assert worker.next_program()


def test_the_check_sees_flax_axis_rules():
    linen = pytest.importorskip("flax.linen")

    def count_rules(x):
        return x + len(linen.get_logical_axis_rules())

    with Worker([keep(count_rules, 1.0)]) as worker:
        with linen.logical_axis_rules([("batch", "slice")]):
            jit(count_rules)(1.0)
        assert isinstance(worker.verdict(), wire.ProgramDiffers)


def test_closures_of_one_factory_keep_a_program_each():
    with Worker() as worker:
        jit(scaled_by(2.0))(1.0)
        jit(scaled_by(3.0))(1.0)
        kept = [worker.next_message(), worker.next_message()]
    with Worker(kept) as worker:
        assert (jit(scaled_by(2.0))(1.0), jit(scaled_by(3.0))(1.0)) == (2.0, 3.0)
        assert isinstance(worker.next_message(), wire.RunningUnchecked)
        assert worker.verdict() == wire.ProgramsAgree()


def test_a_closure_is_found_by_its_plain_values_in_any_order():
    def phase(rate):
        return lambda x: x * rate

    with Worker() as worker:
        jit(phase(2.0))(1.0)
        jit(phase(3.0))(1.0)
        kept = [worker.next_message(), worker.next_message()]
    with Worker(kept) as worker:
        assert jit(phase(3.0))(1.0) == 3.0
        assert worker.verdict() == wire.ProgramsAgree()


def test_static_arguments_that_print_alike_keep_a_program_each():
    class Settings:
        def __init__(self, rate):
            self.rate = rate

    def both():
        scale = jit(lambda settings, x: x * settings.rate, static_argnums=0)
        return scale(Settings(2.0), 1.0), scale(Settings(3.0), 1.0)

    with Worker() as worker:
        both()
        kept = [worker.next_message(), worker.next_message()]
    with Worker(kept) as worker:
        assert both() == (2.0, 3.0)
        assert isinstance(worker.next_message(), wire.RunningUnchecked)
        assert worker.verdict() == wire.ProgramsAgree()


def test_a_cost_analysis_after_the_call_does_not_spoil_the_check():
    with Worker([keep(scaled_by(2.0), 1.0)]) as worker:
        (double := jit(scaled_by(2.0)))(1.0)
        assert double.lower(1.0).compile().cost_analysis()
        assert worker.verdict() == wire.ProgramsAgree()


RATE = 2.0


def rate_in_a_global():
    def helper():
        return RATE

    return (lambda x: x * helper()), lambda rate: globals().update(RATE=rate)


def rate_in(holder, read, write):
    return lambda: ((lambda x: x * read(holder)), functools.partial(write, holder))


class Trainer:
    rate, step = 2.0, 0

    def scale(self, x):
        return x * self.rate


@dataclasses.dataclass(slots=True)
class Slotted:
    rate: float = 2.0


def rate_in_a_dropout():
    dropout = pytest.importorskip("flax.nnx").Dropout(0.5)
    key = jax.random.key(0)

    def scale(x):
        return dropout(jnp.full(9, x), rngs=key).max()

    return scale, lambda rate: dropout.train() if rate == 2.0 else dropout.eval()


def set_rate(holder, rate):
    holder.rate = rate


TEMPORARY_VALUES = {
    "global": rate_in_a_global,
    "dict": rate_in({}, lambda holder: holder["rate"], lambda holder, rate: holder.update(rate=rate)),
    "array": rate_in(np.zeros(1), lambda holder: float(holder[0]), np.ndarray.fill),
    "namespace": rate_in(types.SimpleNamespace(), lambda holder: holder.rate, set_rate),
    "method": rate_in(Trainer(), lambda holder: holder.scale(1), set_rate),
    "class": rate_in(type("Settings", (), {}), lambda holder: holder.rate, set_rate),
    "slot": rate_in(Slotted(), lambda holder: holder.rate, set_rate),
    "nnx": rate_in_a_dropout,
}


@pytest.mark.parametrize("case", TEMPORARY_VALUES)
def test_a_value_that_holds_only_during_the_call_is_never_confirmed_or_kept(case, caplog):
    function, set_value = TEMPORARY_VALUES[case]()

    def call_with_another_value():
        set_value(3.0)
        jit(function)(1.0)
        set_value(2.0)

    set_value(2.0)
    with Worker([keep(function, 1.0)]) as worker:
        call_with_another_value()
        assert "changed after the call" in worker.verdict().reason
    with Worker() as worker, caplog.at_level(logging.WARNING, "elastic_fsm"):
        call_with_another_value()
        worker.programs.checks.after_steps()
    assert "changed after the call" in caplog.text


def test_an_attribute_that_the_function_does_not_name_may_change():
    trainer = Trainer()
    trainer.step = 1
    with Worker([keep(trainer.scale, 1.0)]) as worker:
        jit(trainer.scale)(1.0)
        trainer.step += 1
        assert worker.verdict() == wire.ProgramsAgree()


def test_a_call_inside_a_transformation_is_traced():
    with Worker([keep(scaled_by(2.0), 1.0)]) as worker:
        assert jax.grad(jit(scaled_by(3.0)))(1.0) == 3.0
        assert worker.sent.empty()


def test_a_damaged_program_is_not_run():
    kept = keep(scaled_by(2.0), 1.0)
    with open(kept.files[0].fd, "r+b", closefd=False) as file:
        file.seek(-9, 2)
        file.write(b"damaged")
    with Worker([kept]) as worker:
        assert jit(scaled_by(2.0))(1.0) == 2.0
        assert worker.next_program()  # in its place


def with_callback(x):
    jax.debug.callback(lambda: None)
    return x


def with_new_class(x):
    return TrainState(x, None, object())


def with_mutable_array():
    total = jax.new_ref(jnp.zeros(()))

    def add(x):
        total[...] += x
        return x

    return add


@pytest.mark.parametrize(
    ("make", "reason"),
    [(lambda: with_callback, "callbacks"), (lambda: with_new_class, "TrainState"), (with_mutable_array, "mutable")],
)
def test_what_cannot_be_kept_falls_back_and_says_so_once(make, reason, caplog):
    with Worker() as worker, caplog.at_level(logging.WARNING, "elastic_fsm"):
        jitted = jit(make())
        assert jax.tree.leaves([jitted(1.0), jitted(jnp.float32(2))]) == [1, 2]
        worker.programs.checks.after_steps()
    assert worker.sent.empty()
    [message] = caplog.messages
    assert reason in message


@pytest.mark.parametrize("warm_up", [lambda f, x: f(x), lambda f, x: f.lower(x).compile()], ids=["call", "compile"])
@pytest.mark.parametrize("has_same_shape", [True, False])
def test_a_warm_up_is_named_if_it_keeps_the_program_from_being_kept(warm_up, has_same_shape, caplog):
    with Worker() as worker, caplog.at_level(logging.WARNING, "elastic_fsm"):
        jitted = jit(scaled_by(2.0))
        worker.programs.stop()
        warm_up(jitted, np.ones(2 if has_same_shape else 3))
        worker.programs.start()
        assert [jitted(np.ones(2))[0] for _ in range(2)] == [2, 2]
        assert has_same_shape or worker.next_program()
    assert ["warm-up" in message for message in caplog.messages] == [True] * has_same_shape


def test_it_serves_as_a_method_and_has_the_methods_of_jax_jit():
    class Model:
        double = jit(lambda self, x: x * 2, static_argnums=0)

    with Worker():
        assert Model().double(2) == 4
        assert Model.double.eval_shape(Model(), jnp.ones(3)).shape == (3,)


def test_without_a_supervisor_it_is_jax_jit():
    assert type(elastic_fsm.jit(abs)) is type(jax.jit(abs))
    assert elastic_fsm.jit(static_argnums=0)(lambda n: jnp.ones(n))(2).shape == (2,)
