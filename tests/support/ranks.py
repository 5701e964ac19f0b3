"""Runs a test's function on several ranks. The processes are started once, and serve all tests of a session.

With a GPU for each rank they use NCCL. With fewer they share the first over gloo, since NCCL would refuse that.
"""

import atexit
import contextlib
import datetime
import faulthandler
import functools
import importlib.util
import multiprocessing
import os
import sys
import tempfile
import traceback
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

WORLD = 4
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
NCCL = torch.cuda.device_count() >= WORLD
# Seconds for a job, and for one collective. On a GPU, ranks also wait while others compile their kernels.
JOB_LIMIT, COLLECTIVE_LIMIT = (900, 600) if DEVICE.type == "cuda" else (300, 120)
gathers_dtensors = pytest.mark.skipif(
    DEVICE.type == "cuda" and not NCCL, reason="torch crashes when it gathers a DTensor of a GPU over gloo"
)


def on_ranks(count, function, *args, timeout=JOB_LIMIT):
    """Each rank's `function(*args)`, in a world of `count` ranks. It must be defined at the top of a test file."""
    _, pipes, folder = _workers()
    job = function.__code__.co_filename, function.__name__, args, count, tempfile.mkdtemp(dir=folder.name)
    for pipe in pipes[:count]:
        pipe.send(job)
    answers = [_answer(pipe, timeout) for pipe in pipes[:count]]
    if failures := [f"rank {rank}: {error}" for rank, (_, error) in enumerate(answers) if error]:
        _stop()
        pytest.fail("\n".join(failures), pytrace=False)
    return [result for result, _ in answers]


def _answer(pipe, timeout):
    try:
        return pipe.recv() if pipe.poll(timeout) else (None, f"gave no answer within {timeout} s")
    except (EOFError, ConnectionError):
        return None, "died"


@contextlib.contextmanager
def timeline(*functions):
    """The order in which collectives start, are waited for, and each `(module, name)` is called."""
    from ottava import explain
    from ottava.pytorch.parallel import collectives

    events, started = [], collectives._started

    def logged(name, function):
        return lambda *args, **kwargs: events.append(name) or function(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        stack.enter_context(explain())  # or a tape might repeat the calls unseen
        start = logged("start", lambda result: logged("wait", started(result)))
        stack.enter_context(mock.patch.object(collectives, "_started", start))
        for module, name in functions:
            stack.enter_context(mock.patch.object(module, name, logged(name, getattr(module, name))))
        yield events


@functools.cache
def _workers():
    """One process imports torch, and the ranks are forked from it."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch.distributed.fsdp", "torch.distributed.checkpoint", "torch._dynamo"])
    pairs = [context.Pipe() for _ in range(WORLD)]
    processes = [context.Process(target=_serve, args=(r, pair[1]), daemon=True) for r, pair in enumerate(pairs)]
    for process in processes:
        process.start()
    atexit.register(_stop)
    return processes, [pair[0] for pair in pairs], tempfile.TemporaryDirectory()


def _stop():
    if _workers.cache_info().currsize:
        processes, _, folder = _workers()
        _workers.cache_clear()
        for process in processes:
            process.kill()
            process.join()
        folder.cleanup()


@functools.cache
def _module(path):
    spec = importlib.util.spec_from_file_location(Path(path).stem, path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _serve(rank, pipe):
    faulthandler.enable()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", FutureWarning)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    if DEVICE.type == "cuda":
        torch.cuda.set_device(rank * NCCL)
    with contextlib.suppress(EOFError):
        while True:
            pipe.send(_run(rank, *pipe.recv()))


def _run(rank, path, name, args, count, folder):
    """A rank that fails closes its connections, which wakes those that wait for it."""
    from ottava.pytorch.scaling import roster, schedule

    try:
        store, patience = Path(folder, "store").as_uri(), datetime.timedelta(seconds=COLLECTIVE_LIMIT)
        dist.init_process_group("cpu:gloo,cuda:nccl" if NCCL else "gloo", store, patience, count, rank)
        torch.manual_seed(0)
        result = getattr(_module(path), name)(*args)
        assert not torch._C._distributed_c10d._get_work_registry_size(), "a collective was never waited for"
        dist.barrier()
        return result, None
    except BaseException:
        return None, traceback.format_exc()
    finally:
        dist.destroy_process_group()
        schedule.reset()  # the next world reuses the names of groups
        roster.living.clear()  # DeepSpeed never frees a model, and the next world would list its layers
