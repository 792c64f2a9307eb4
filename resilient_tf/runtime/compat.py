"""Every private TensorFlow name that we use, and every difference between its versions."""

# The version check has to come before the imports that depend on it.
# ruff: noqa: E402

from __future__ import annotations

import contextlib
import functools
import gc
import os
import sys
import types
from typing import Any, Callable, ContextManager, Iterator

try:
    import tensorflow
except ModuleNotFoundError as error:
    if error.name != "tensorflow":
        raise
    _wanted = "tensorflow" if sys.version_info >= (3, 8) else "tensorflow==1.15.5 'protobuf<3.21'"
    raise ModuleNotFoundError(
        f"resilient_tf needs TensorFlow 1.15 or later, and {sys.executable} has none. "
        f"Install your own build, or run: pip install {_wanted}",
        name="tensorflow",
    ) from None

VERSION = tuple(int(part) for part in tensorflow.__version__.split(".")[:2])
if VERSION < (1, 15):
    raise ImportError(
        f"resilient_tf needs TensorFlow 1.15 or later, and this is {tensorflow.__version__}. "
        "docs/migration.md gives the way up."
    )

tf = tensorflow.compat.v1

from tensorflow.core.protobuf import tensor_bundle_pb2 as tensor_bundle_pb2
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl.api import tf_convert
from tensorflow.python.client.session import BaseSession, Session, SessionInterface, _FetchHandler
from tensorflow.python.client.session import tf_session as _c_api
from tensorflow.python.data.ops.dataset_ops import DatasetV1Adapter as DatasetV1Adapter
from tensorflow.python.distribute import distribute_coordinator_context
from tensorflow.python.framework import c_api_util, meta_graph, ops
from tensorflow.python.lib.io import file_io
from tensorflow.python.training import checkpoint_utils, monitored_session, supervisor

# Taken now, because install() replaces them later.
StockSupervisor = supervisor.Supervisor
stock_training_session = monitored_session.MonitoredTrainingSession
stock_save = tf.train.Saver.save
stock_restore = tf.train.Saver.restore
stock_checkpoint_reader = tf.train.NewCheckpointReader
_stock_checkpoint_state = tf.train.get_checkpoint_state

USE_DEFAULT = monitored_session.USE_DEFAULT
OBJECT_GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
GLOBAL_STEP_READ_KEY = "global_step_read_op_cache"
SAVED_MODEL_INITIALIZERS = "saved_model_initializers"
CONTROL_SLOT = -1
HOOKED_RUN_KEY = "caller"
"""Under which a monitored session puts the script's fetches among its hooks'."""
HAS_SAVE_GRAPH_DEF = VERSION >= (2, 2)
SLIM_MODULES = ("tf_slim.learning", "tensorflow.contrib.slim.python.slim.learning")


def with_globals(function: Any, **replacements: Any) -> Any:
    """A copy of `function` that sees other values for some of its module's names. Nothing is patched."""
    copy = types.FunctionType(
        function.__code__,
        {**function.__globals__, **replacements},
        function.__name__,
        function.__defaults__,
        function.__closure__,
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def training_hooks(**arguments: Any) -> list[Any]:
    """The hooks that `MonitoredTrainingSession` would run for these arguments, in its order."""
    if not HAS_SAVE_GRAPH_DEF:
        del arguments["save_graph_def"]
    assemble = with_globals(stock_training_session, MonitoredSession=lambda hooks, **_: hooks)
    return list(assemble(**arguments))


def require_graph_mode(name: str) -> None:
    if tf.executing_eagerly():
        raise RuntimeError(
            f"{name} needs graph mode, and eager execution is on. Call "
            "tf.compat.v1.disable_eager_execution() first, or build the model and open the session inside "
            "`with tf.Graph().as_default():`."
        )


def under_distribute_coordinator() -> bool:
    return distribute_coordinator_context.get_current_worker_context() is not None


# Sessions

_MOST_HANDLERS = 64
_ELEMENTS = (tf.Operation, tf.Tensor, tf.Variable)


def key_of(fetches: Any) -> Any:
    """Equal for equal nests of names, ops and tensors, which last as long as their graph. Else `None`."""
    kind = type(fetches)
    if kind is dict or kind is list or kind is tuple:
        keys = tuple(map(key_of, fetches.values() if kind is dict else fetches))
        return None if None in keys else (tuple(fetches) if kind is dict else kind, keys)
    return id(fetches) if isinstance(fetches, _ELEMENTS) else fetches if kind is str else None


class Fetches:
    """A nest of fetches, taken apart as `Session.run` does. It raises what that would."""

    def __init__(self, graph: Any, nest: Any) -> None:
        self._handler = _FetchHandler(graph, nest, {})
        self.targets, self.tensors = self._handler.targets(), self._handler.fetches()
        self._nest = nest  # So that no other object takes an id that a key holds.

    def pack(self, session: Any, values: list[Any]) -> Any:
        return self._handler.build_results(session, values)


class OwnSession(Session):
    """`install()` leaves it alone."""


class CachingSession(OwnSession):
    """Stock takes the fetches apart anew for each run. Doing it once pays for our helper thread."""

    def __init__(self, target: str, graph: Any, config: Any, copy: Any = None) -> None:
        """With a `GraphCopy`, that is what runs, as far as it has caught up."""
        super().__init__(target, graph=copy.native if copy else graph, config=config)
        self._graph, self.device_filters = graph, set(config.device_filters)
        self._known: dict[Any, Fetches] = {}

    def _run(self, handle: Any, fetches: Any, feed_dict: Any, *rest: Any) -> Any:
        key = None if handle or feed_dict or self._closed else key_of(fetches)
        known = self._known.get(key)
        if known is not None:
            return known.pack(self, self._do_run(None, known.targets, known.tensors, {}, *rest))
        result = Session._run(self, handle, fetches, feed_dict, *rest)
        if key is not None:
            if len(self._known) >= _MOST_HANDLERS:
                self._known.clear()
            known = Fetches(self.graph, fetches)
            if known.targets or known.tensors:
                self._known[key] = known
        return result


class _Riding:
    """Stands for a `CachingSession` in one run, and fetches more than the script has asked for."""

    _run = CachingSession._run

    def __init__(self, session: Any, riders: list[Any]) -> None:
        self._real, self._riders = session, riders
        self.ridden: list[Any] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def _do_run(self, handle: Any, targets: list, tensors: list, *rest: Any) -> Any:
        values = self._real._do_run(handle, targets, [*tensors, *self._riders], *rest)
        self.ridden = values[len(tensors) :]
        return values[: len(tensors)]


def run_with_riders(session: Any, riders: list[Any], *arguments: Any) -> tuple[Any, list[Any] | None]:
    """`session.run(*arguments)`, and the values of tensors that may be in the graph's copy alone."""
    riding = _Riding(session, riders)
    return Session.run(riding, *arguments), riding.ridden


class _OnGraph:
    def __init__(self, session: Any, graph: Any) -> None:
        self._real, self.graph, self._graph = session, graph, graph

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


def run_added(session: Any, fetches: Any, feed_dict: Any, options: Any = None) -> Any:
    """For an op or a tensor that was added to the graph's copy, or a list of them."""
    graph = (fetches[0] if isinstance(fetches, list) else fetches).graph
    if options is None:
        return Session._run(_OnGraph(session, graph), None, fetches, feed_dict, None, None)
    with c_api_util.tf_buffer(options.SerializeToString()) as serialised:
        return Session._run(_OnGraph(session, graph), None, fetches, feed_dict, serialised, None)


class SessionProxy(SessionInterface):
    """Stands for a session, as tfdbg's wrappers do."""

    def __init__(self, session: Any) -> None:
        self._sess = session

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sess, name)

    @property
    def graph(self) -> Any:
        return self._sess.graph

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return self._sess.run(*args, **kwargs)


class ForwardingSession(Session):
    """A `tf.Session` by type that owns no native session, for subclasses that forward their calls."""

    def __init__(self, target: str, graph: Any, config: Any) -> None:
        self._target = tf.compat.as_bytes(target)
        self._graph = graph
        self._config = config
        self._add_shapes = config.graph_options.infer_shapes
        self._session = None
        self._closed = False
        self._default_graph_context_manager = None
        self._default_session_context_manager = None

    def __del__(self) -> None:
        pass

    @property
    def is_closed(self) -> bool:
        return self._closed

    def mark_closed(self) -> None:
        self._closed = True

    def forward(self, fetches: Any, work: Callable[[Any], Any]) -> Any:
        """Calls `work`, which runs the fetches, with the real session."""
        raise NotImplementedError

    def _make_callable_from_options(self, options: Any) -> Callable[..., Any]:
        """Keras runs graph functions through this."""
        made: list[Any] = [None, None]
        fetches = [*options.fetch, *options.target]

        def call_on(real: Any, *args: Any, **kwargs: Any) -> Any:
            if made[0] is not real:
                made[:] = real, real._make_callable_from_options(options)
            return made[1](*args, **kwargs)

        return lambda *args, **kwargs: self.forward(fetches, lambda real: call_on(real, *args, **kwargs))


def stock_session(target: Any, graph: Any, config: Any) -> Any:
    session = object.__new__(Session)
    session.__init__(target, graph, config)
    return session


def after_stock_session_opens(callback: Callable[[Any, Any, Any], None]) -> None:
    """It gets the session, its target and its config."""
    stock = BaseSession.__init__

    @functools.wraps(stock)
    def initialise(session: Any, target: Any = "", graph: Any = None, config: Any = None) -> None:
        stock(session, target, graph, config)
        if not isinstance(session, OwnSession):
            callback(session, target, config)

    BaseSession.__init__ = initialise


def is_eager_outside_functions() -> bool:
    return bool(ops.executing_eagerly_outside_functions())


def parameter_server_strategy() -> Any:
    """TensorFlow 2's class, if there is one."""
    module = sys.modules.get("tensorflow.python.distribute.parameter_server_strategy_v2")
    return getattr(module, "ParameterServerStrategyV2", None)


def around_every_run(wrapper: Callable[[Any, list, Callable[[], Any]], Any]) -> Callable[[], None]:
    """Passes the runs of all sessions through `wrapper(session, ops, proceed)`. Returns the undo."""
    original = BaseSession._call_tf_sessionrun

    def call(session: Any, options: Any, feeds: Any, fetches: list, targets: list, metadata: Any) -> Any:
        names = map(_c_api.TF_OperationName, [*targets, *(output.oper for output in fetches)])
        known = []
        for name in names:
            with contextlib.suppress(KeyError):  # One that was added to the graph's copy.
                known.append(session.graph.get_operation_by_name(name))
        return wrapper(session, known, lambda: original(session, options, feeds, fetches, targets, metadata))

    BaseSession._call_tf_sessionrun = call
    return lambda: setattr(BaseSession, "_call_tf_sessionrun", original)


def register_graph(session: Any) -> None:
    """Makes the master create the session on every task now, instead of at its first run."""
    session._extend_graph()


def default_config() -> Any:
    from tensorflow.python.eager import context

    return context.context().config


def unwrap(session: Any) -> Any:
    """The session under any monitored sessions and tfdbg wrappers."""
    while not isinstance(session, BaseSession):
        if isinstance(session, monitored_session._MonitoredSession):
            session = session._tf_sess()
        elif isinstance(session, SessionInterface) and "_sess" in vars(session):
            session = session._sess
        else:
            break
    return session


def coordinator_of(monitored: Any) -> Any:
    return monitored._coordinated_creator.coord


def around_reopening(monitored: Any, around: Callable[[], ContextManager[Any]]) -> None:
    """Stock opens another session when a hook or a thread raises `UnavailableError` or `AbortedError`."""
    creator = monitored._coordinated_creator
    create = creator.create_session

    def create_within() -> Any:
        with around():
            return create()

    creator.create_session = create_within


def hook_has_asked_to_stop(monitored: Any) -> bool:
    session = monitored._sess
    while isinstance(session, monitored_session._WrappedSession):
        if isinstance(session, monitored_session._HookedSession):
            return bool(session._should_stop)
        session = session._sess
    return False


def error_of(coordinator: Any) -> BaseException | None:
    recorded = coordinator._exc_info_to_raise
    return recorded[1] if recorded else None


def _instances_of(kind: Any) -> list[Any]:
    """An instance refers to its class, which finds it."""
    classes = [kind, *kind.__subclasses__()]
    return [each for each in gc.get_referrers(*classes) if type(each) in classes]


def live_servers() -> list[Any]:
    return [each for each in _instances_of(tf.train.Server) if vars(each).get("_server")]


# Graphs


def import_natively(graph: Any, nodes: Any, known: dict[tuple[str, int], Any]) -> None:
    """Adds a GraphDef to the native graph alone.

    `known` maps its inputs to tensors and ops that are there already. Only their names count.
    """
    holder = graph._c_graph
    with holder.get() if hasattr(holder, "get") else contextlib.nullcontext(holder) as native:
        scoped = c_api_util.ScopedTFImportGraphDefOptions()
        _c_api.TF_ImportGraphDefOptionsSetValidateColocationConstraints(scoped.options, False)
        for (name, index), original in known.items():
            if index == CONTROL_SLOT:
                _c_api.TF_ImportGraphDefOptionsRemapControlDependency(scoped.options, name, original._c_op)
            else:
                output = original._as_tf_output()
                _c_api.TF_ImportGraphDefOptionsAddInputMapping(scoped.options, name, index, output)
        with c_api_util.tf_buffer(nodes.SerializeToString()) as serialised:
            results = _c_api.TF_GraphImportGraphDefWithResults(native, serialised, scoped.options)
            _c_api.TF_DeleteImportGraphDefResults(results)


def while_unchanged(graph: Any) -> ContextManager[Any]:
    """Waits for any loop or gradient that another thread is building, as a session does."""
    return graph._session_run_lock()


def is_in_control_flow(op: Any) -> bool:
    return op._get_control_flow_context() is not None


def serialise_iterator(handle: Any) -> Any:
    """TensorFlow 2 can leave out what Python and random ops hold, and 1.15 refuses such a pipeline."""
    policy = {"external_state_policy": 1} if VERSION >= (2, 3) else {}
    return tf.raw_ops.SerializeIterator(resource_handle=handle, **policy)


def control_consumers(op: Any) -> list[Any]:
    return list(op._control_outputs)


def definition_of(graph: Any, op_type: str) -> Any:
    find = getattr(graph, "op_def_for_type", None) or graph._get_op_def
    return find(op_type)


def is_handle(tensor: Any) -> bool:
    return bool(tensor.dtype == tf.resource or tensor.dtype._is_ref_dtype)


def handles_taken_by(op: Any) -> set[str]:
    """By name. An op that is given a reference may only want its value."""
    given = zip(op.inputs, op._input_types)
    return {tensor.name for tensor, kind in given if kind == tf.resource or kind._is_ref_dtype}


def let_take_over_buffer(assignment: Any) -> None:
    """Spares an assignment its copy, as the graph optimiser would. Our own graphs run without that."""
    assignment._set_attr("_grappler_relax_allocator_constraints", tf.AttrValue(b=True))


def function_names(node: Any) -> Iterator[str]:
    """The functions that a NodeDef calls."""
    for attribute in map(node.attr.get, sorted(node.attr)):
        if attribute.HasField("func"):
            yield attribute.func.name
        elif attribute.HasField("list"):
            yield from (function.name for function in attribute.list.func)


# Datasets


def converted(function: Callable[..., Any]) -> Callable[..., Any]:
    """What AutoGraph makes of it when tf.data is given it here."""
    return tf_convert(function, ag_ctx.control_status_ctx())


def scan(dataset: Any, start: Any, step: Callable[[Any, Any], Any]) -> Any:
    if hasattr(dataset, "scan"):
        return dataset.scan(start, step)
    return dataset.apply(tf.data.experimental.scan(start, step))


def take_while(dataset: Any, predicate: Callable[..., Any]) -> Any:
    if hasattr(dataset, "take_while"):
        return dataset.take_while(predicate)
    return dataset.apply(tf.data.experimental.take_while(predicate))


def is_sloppy(node: Any) -> bool:
    """Whether a NodeDef is a stage that gives its elements in any order."""
    attributes = dict(node.attr)
    return bool("sloppy" in attributes and attributes["sloppy"].b) or (
        "deterministic" in attributes and attributes["deterministic"].s == b"false"
    )


def turns_order_off(node: Any) -> bool:
    """Whether a NodeDef holds options that make all parallel stages sloppy."""
    if node.op == "OptionsDataset":
        return bool(node.attr["serialized_options"].s.startswith(b"\x08\x00"))  # deterministic = false
    return node.op == "Const" and b"make_sloppy" in node.attr["value"].tensor.SerializeToString()


# Savers, hooks and session managers


def saver_has_ops(saver: Any) -> bool:
    """Any object with `save` and `restore` may stand in for a Saver."""
    return bool(
        saver is not None and getattr(saver, "_is_built", True) and not getattr(saver, "_is_empty", False)
    )


def savers_of(graph: Any) -> list[Any]:
    """Those that the script has made of its variables and still has, in the order of their making."""

    def is_on_graph(saver: Any) -> bool:
        listed = vars(saver).get("_var_list") or ()
        parts = tf.nest.flatten(list(listed.values() if isinstance(listed, dict) else listed))
        return any(getattr(each, "graph", None) is graph for each in parts)

    found = [*graph.get_collection(tf.GraphKeys.SAVERS), *filter(is_on_graph, _instances_of(tf.train.Saver))]
    built = [each for each in found if saver_has_ops(each) and getattr(each, "saver_def", None)]
    return sorted(built, key=lambda each: graph.as_graph_element(each.saver_def.restore_op_name)._id)


def overrides(saver: Any, method: str) -> bool:
    return getattr(getattr(saver, method), "__func__", None) is not getattr(tf.train.Saver, method)


def is_named_newest(prefix: str, state_file: str) -> bool:
    """Whether the `checkpoint` file beside the prefix names it."""
    folder, name = os.path.split(prefix)
    state = _stock_checkpoint_state(folder, state_file)
    return state is not None and os.path.basename(state.model_checkpoint_path) == name


def write_atomically(path: str, data: bytes) -> None:
    file_io.atomic_write_string_to_file(path, data)


def checkpoint_readers() -> dict[str, Any]:
    """The functions that every stock reader of a checkpoint or of its graph goes through, by name."""
    management = sys.modules[_stock_checkpoint_state.__module__]
    return {
        "get_checkpoint_state": _stock_checkpoint_state,
        "checkpoint_exists_internal": management.checkpoint_exists_internal,
        "_get_checkpoint_filename": checkpoint_utils._get_checkpoint_filename,
        "NewCheckpointReader": stock_checkpoint_reader,
        "read_meta_graph_file": meta_graph.read_meta_graph_file,
    }


def only_closes_queue(runner_thread: Any) -> bool:
    return getattr(getattr(runner_thread, "_target", None), "__name__", "") == "_close_on_stop"


def last_checkpoints_with_time(saver: Any) -> list[tuple[str, float]]:
    return list(saver._last_checkpoints)


def next_preserved_after(saver: Any) -> float:
    """The Saver keeps for good the first checkpoint that it wrote after this time."""
    return float(saver._next_checkpoint_time)


def note_preserved(saver: Any, written_at: float) -> None:
    if written_at > saver._next_checkpoint_time:
        saver._next_checkpoint_time += saver.saver_def.keep_checkpoint_every_n_hours * 3600


def checkpoint_name(saver: Any, base: str, step: int | None) -> str:
    if step is None:
        return base
    return f"{base}-{step:08d}" if getattr(saver, "_pad_step_number", False) else f"{base}-{step:d}"


class SaverHookView:
    """The settings of a `CheckpointSaverHook`."""

    def __init__(self, hook: Any) -> None:
        self.hook = hook
        self.directory = hook._checkpoint_dir
        self.basename = hook._save_path[len(str(self.directory)) :].lstrip("/")
        self.writes_meta_graph = getattr(hook, "_save_graph_def", True)

    @property
    def saver(self) -> Any:
        return self.hook._get_saver()

    def move_to(self, directory: str) -> None:
        self.hook._checkpoint_dir = directory
        self.hook._save_path = os.path.join(directory, self.basename)

    def wrap_session(self, wrap: Callable[[Any], Any]) -> None:
        """Has the hook save with `wrap(session)`, if it is stock's own and nothing extends it.

        A subclass or a listener may change the weights around a save, or expect to find its files.
        """
        hook, stock = self.hook, tf.train.CheckpointSaverHook
        patched = [value for name, value in vars(hook).items() if callable(getattr(stock, name, None))]
        if type(hook) is not stock or not all(isinstance(each, _WrappedSave) for each in patched):
            return
        hook._save = _WrappedSave(hook, wrap)


class _WrappedSave:
    def __init__(self, hook: Any, wrap: Callable[[Any], Any]) -> None:
        self._hook, self._wrap = hook, wrap

    def __call__(self, session: Any, step: int) -> Any:
        hook = self._hook
        is_plain = not hook._listeners and not overrides(hook._get_saver(), "save")
        return type(hook)._save(hook, self._wrap(session) if is_plain else session, step)


class EvaluatorView:
    """The loop in which `train_and_evaluate` runs an evaluator task."""

    def __init__(self, training: Any) -> None:
        self._executor = training._TrainingExecutor
        self.evaluate_once = self._executor._execute_evaluator_once

    def replace(self, evaluate_once: Callable[..., Any]) -> None:
        self._executor._execute_evaluator_once = evaluate_once

    @staticmethod
    def model_dir(executor: Any) -> Any:
        return executor._estimator.model_dir

    @staticmethod
    def latest_checkpoint(executor: Any) -> Any:
        return executor._estimator.latest_checkpoint()

    @staticmethod
    def make_last(evaluator: Any) -> None:
        """Its next export is the final one, even of a checkpoint that it has seen."""
        evaluator._max_training_steps, evaluator._previous_ckpt_path = -1, None


def move_summaries(hook: Any, move: Callable[[str], str]) -> None:
    """Changes where a stock summary or step-counter hook writes."""
    if isinstance(hook, (tf.train.SummarySaverHook, tf.train.StepCounterHook)) and hook._output_dir:
        hook._output_dir = move(hook._output_dir)


def summary_writer_of(hooks: list[Any]) -> Any:
    """The writer of the first stock hook that has one, if any has begun."""
    kinds = tf.train.SummarySaverHook, tf.train.StepCounterHook, tf.train.CheckpointSaverHook
    writers = (getattr(hook, "_summary_writer", None) for hook in hooks if isinstance(hook, kinds))
    return next(filter(None, writers), None)


def manager_settings(manager: Any) -> dict[str, Any]:
    return {
        "local_init_op": manager._local_init_op,
        "ready_op": manager._ready_op,
        "ready_for_local_init_op": manager._ready_for_local_init_op,
        "local_init_run_options": manager._local_init_run_options,
        "local_init_feed_dict": getattr(manager, "_local_init_feed_dict", None),
    }


def creator_settings(creator: Any) -> dict[str, Any] | None:
    """Those of one of stock's two session creators, unless a subclass opens the session in its own way."""
    names = "scaffold", "master", "config", "checkpoint_dir", "checkpoint_filename_with_path", "max_wait_secs"
    for stock in (tf.train.ChiefSessionCreator, tf.train.WorkerSessionCreator):
        methods = "create_session", "_get_session_manager"
        if all(
            getattr(getattr(creator, each, None), "__func__", None) is getattr(stock, each)
            for each in methods
        ):
            settings = {name: getattr(creator, f"_{name}", None) for name in names}
            return {**settings, "is_chief": stock is tf.train.ChiefSessionCreator}
    return None


def graph_of(supervisor_or_manager: Any) -> Any:
    return supervisor_or_manager._graph


def open_writer(writer: Any) -> Any:
    """A summary writer, or `None` if it has been closed."""
    return None if getattr(writer, "_closed", False) else writer


def use_manager(stock_supervisor: Any, manager: Any) -> None:
    stock_supervisor._session_manager = manager


def local_init_feed_dict(scaffold: Any) -> Any:
    return getattr(scaffold, "local_init_feed_dict", None)
