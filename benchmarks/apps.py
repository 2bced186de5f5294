"""Time whole applications from start to exit, with and without `ortnorm run`."""

import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.app_jobs import EMBEDDING_APPS, JOB_FACTORIES, Job
from benchmarks.common import print_table, time_call
from ortnorm.tools.measurement.bench import TimingComparison
from ortnorm.tools.measurement.machine import describe_machine
from ortnorm.tools.measurement.timing import format_seconds

_ZERO_OPTION = "--masked-outputs zero"


def _measure_job(job: Job, round_count: int, options: list[str]) -> list[str]:
    """Return table cells with the plain time, ortnorm's times with a cold and a warm cache, and the speed-up."""
    run_with_ortnorm = partial(job.run_with_ortnorm, *options)
    plain_seconds: list[float] = []
    ortnorm_seconds: list[float] = []
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["ORTNORM_CACHE"] = cache_directory
        cold_cache_seconds = time_call(run_with_ortnorm)
        for round_index in range(round_count):  # The order alternates between rounds.
            if round_index % 2 == 0:
                plain_seconds.append(time_call(job.run_plain))
                ortnorm_seconds.append(time_call(run_with_ortnorm))
            else:
                ortnorm_seconds.append(time_call(run_with_ortnorm))
                plain_seconds.append(time_call(job.run_plain))
    timing = TimingComparison.from_samples(plain_seconds, ortnorm_seconds)
    durations = timing.before_seconds, cold_cache_seconds, timing.after_seconds
    return [*map(format_seconds, durations), str(timing.speedup)]


def main(
    app: Annotated[list[str] | None, typer.Option(help=f"One of {', '.join(JOB_FACTORIES)}. Repeatable.")] = None,
    rounds: int = 3,
) -> None:
    rows = []
    for app_name in app or JOB_FACTORIES:
        for is_long in False, True:
            round_count = rounds if is_long else 2 * rounds + 1
            with tempfile.TemporaryDirectory() as working_directory:
                job = JOB_FACTORIES[app_name](Path(working_directory), is_long)
                job_label = "long" if is_long else "short"
                rows.append([app_name, job_label, *_measure_job(job, round_count, [])])
                if is_long and app_name in EMBEDDING_APPS:
                    cells = _measure_job(job, round_count, _ZERO_OPTION.split())
                    rows.append([app_name, f"{job_label}, `{_ZERO_OPTION}`", *cells])
    print(f"{describe_machine()}.\n")
    print_table(["application", "job", "plain", "ortnorm run, first start", "later starts", "speed-up"], rows)


if __name__ == "__main__":
    typer.run(main)
