"""Runs generated programs under torch's loader and flatload's, and compares their batches and their peak memory.

A peak is the footprint of the program's process tree, with its shared memory, so other work on the machine doesn't
change it. Libraries are imported once, and each run is forked from there.
"""

import argparse
import contextlib
import ctypes
import functools
import gc
import importlib
import multiprocessing
import os
import re
import signal
import statistics
import sys
import time
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing import forkserver
from pathlib import Path

sys.path.insert(0, str(TESTS := Path(__file__).resolve().parents[1] / "tests"))
import torch
from support.programs import difference, generate, run

import flatload
from flatload.memory.usage import anonymous_bytes, footprint, kernel_text, memory_totals, process_tree

MIB = 1024 * 1024
MADV_COLLAPSE = 25
MOST_MEMORY = 1.05
SECONDS_BETWEEN_READINGS = 0.4
PRELOADED = ["support.programs", "flatload.loader.workers.worker", "flatload.sharing.spawned", "numpy.random"]
LARGE_LIBRARIES = ["pandas", "torch_geometric.data"]


def prepare(modules, measuring):
    """Make this process one from which programs are forked."""
    for module in modules:
        importlib.import_module(module)
    list(flatload.DataLoader(range(4), num_workers=1, multiprocessing_context="fork"))  # It imports more as it goes.
    multiprocessing.set_forkserver_preload(modules)
    first = multiprocessing.get_context("forkserver").Process()
    first.start()
    first.join()
    del sys.modules["__main__"].__file__  # Each worker that isn't forked would run this script again.
    # A forked program isn't the server's parent, and would fail to ask whether it still runs.
    forkserver._forkserver.ensure_running = lambda: None
    gc.collect()
    gc.freeze()
    if not measuring:  # With the libraries' objects in huge pages, a fork takes less than half as long.
        for bounds in re.findall(
            r"^(\w+)-(\w+) rw-p \w+ 00:00 0 *(?:\[heap])?$", kernel_text(os.getpid(), "maps"), re.M
        ):
            start, stop = (int(bound, 16) for bound in bounds)
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), MADV_COLLAPSE)


def memory_of_the_rest():
    """The footprint without the pages that only this process still has. A program on its own would overwrite those."""
    return footprint().total - memory_totals(os.getpid())["Private_Dirty"]


def in_a_fork(function, seconds):
    """Return `function(read_memory)` and the peak since its first call of that. A failure is returned as a string."""
    ours, theirs = multiprocessing.Pipe()

    def read_memory():
        theirs.send(None)
        theirs.recv()

    if (pid := os.fork()) == 0:
        try:
            os.setpgrp()
            theirs.send(function(read_memory))
        except BaseException:
            lines = traceback.format_exc().strip().splitlines()
            where = "flatload's" if any("/flatload/loader/" in line for line in lines) else "torch's"
            theirs.send("\n  ".join([f"it raised under {where} loader", *lines[-5:]]))
        finally:
            os._exit(0)
    peak, result, deadline = 0, None, time.monotonic() + seconds
    with ours, theirs:
        while result is None:
            ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            if ours.poll(SECONDS_BETWEEN_READINGS):
                if (result := ours.recv()) is None:
                    peak = max(peak, memory_of_the_rest())
                    ours.send(None)
            elif ended or time.monotonic() > deadline:
                result = f"ended with status {ended.si_status}" if ended else f"took over {seconds} s"
            elif peak:
                peak = max(peak, memory_of_the_rest())
    # A program that failed may leave workers: in its own process group, or as children of the fork server.
    for left in (-pid, *process_tree(forkserver._forkserver._forkserver_pid)[1:]):
        with contextlib.suppress(ProcessLookupError):
            os.kill(left, signal.SIGKILL)
    os.waitpid(pid, 0)
    return result, peak


def compare(program, options):
    """Return what went wrong if anything did, whether flatload shared data, and each side's peak and time."""
    loaders = torch.utils.data.DataLoader, torch.utils.data.DataLoader if options.check else flatload.DataLoader
    results, costs = [], []
    if options.memory:
        for loader_class in loaders:
            # What this process keeps for other programs, such as the fork server, doesn't count.
            idle, started = footprint().total - anonymous_bytes(os.getpid()), time.monotonic()
            result, peak = in_a_fork(functools.partial(run, program, loader_class), options.timeout)
            results.append(result)
            costs.append(((peak - idle) / MIB, time.monotonic() - started))
    else:  # Forks take most of a small program's time, so its two sides share one.
        both, _ = in_a_fork(lambda _: [run(program, loader_class) for loader_class in loaders], options.timeout)
        results = [both] if isinstance(both, str) else both
    if errors := [result for result in results if isinstance(result, str)]:
        return errors[0], False, []
    (theirs, _), (ours, shared) = results
    failure = (where := difference(theirs, ours)) and f"batches differ at {where}"
    if costs and not failure and costs[1][0] > MOST_MEMORY * costs[0][0]:
        failure = "it takes more memory"
    return failure, shared, costs


def outcomes(programs, options):
    """Yield each program with its outcome. Those that need large libraries come last, as these slow down every fork."""
    for modules in (PRELOADED, PRELOADED + LARGE_LIBRARIES):
        if chosen := [one for one in programs if ("slow_import" in one.traits) == (modules is not PRELOADED)]:
            # Forked jobs would share pages with each other, and so change each other's footprint.
            spawn = multiprocessing.get_context("spawn")
            with ProcessPoolExecutor(options.jobs, spawn, prepare, (modules, options.memory)) as pool:
                pending = {pool.submit(compare, program, options): program for program in chosen}
                yield from ((pending[future], *future.result()) for future in as_completed(pending))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, help="run just these, and describe each")
    parser.add_argument("--first", type=int, default=0, help="the first seed (default: 0)")
    parser.add_argument("--count", type=int, default=200, help="how many seeds (default: 200)")
    parser.add_argument("--memory", action="store_true", help="run large programs, and compare their memory too")
    parser.add_argument("--mib", type=int, default=100, help="the size of a large program's records (default: 100)")
    parser.add_argument("--jobs", type=int, default=2, help="programs at once (default: 2)")
    parser.add_argument("--timeout", type=int, default=90, help="seconds for one run (default: 90)")
    parser.add_argument("--check", action="store_true", help="compare torch with itself, to test the generator")
    options = parser.parse_args()
    seeds = options.seeds or range(options.first, options.first + options.count)
    # The order of a set of strings must be the same in each spawned worker.
    os.environ.update(PYTHONHASHSEED="0", OMP_NUM_THREADS="1", PYTHONWARNINGS="ignore")
    # Older fork servers preload without our path. The tests' sitecustomize makes imports quicker.
    os.environ["PYTHONPATH"] = os.pathsep.join([*sys.path, str(TESTS / "support" / "site")])
    failed, ratios, sharing, started = [], {}, 0, time.monotonic()
    warnings.simplefilter("ignore", FutureWarning)  # PyG warns as it is imported.
    programs = [generate(seed, options.mib if options.memory else None) for seed in seeds]
    for done, (program, failure, shared, costs) in enumerate(outcomes(programs, options), 1):
        sharing += shared
        failed += [program.seed] if failure else []
        if failure or costs or options.seeds:
            print(program)
        if costs:
            (their_peak, their_time), (peak, seconds) = costs
            ratios[program.seed] = ratio = peak / their_peak
            print(f"  {ratio:.2f}: {peak:.0f} MiB against {their_peak:.0f}, {seconds:.1f} s against {their_time:.1f}")
        if failure:
            print(f"  FAILED: {failure}")
        if done % 100 == 0 or done == len(seeds):
            print(f"{done} programs in {time.monotonic() - started:.0f} s: {sharing} shared data, {len(failed)} failed")
        sys.stdout.flush()
    if len(ratios) > 1:
        spread = min(ratios.values()), *statistics.quantiles(ratios.values(), method="inclusive"), max(ratios.values())
        print("flatload's peak over torch's (least, quartiles, most):", *(f"{ratio:.2f}" for ratio in spread))
        worst = sorted(ratios, key=ratios.get, reverse=True)[:8]
        print("The worst seeds:", ", ".join(f"{seed} ({ratios[seed]:.2f})" for seed in worst))
    sys.exit(f"These seeds failed: {' '.join(map(str, sorted(failed)))}" if failed else 0)


if __name__ == "__main__":
    main()
