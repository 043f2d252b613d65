"""The one way by which tests reach the inside of an Engine."""

from fastcloze.engine.run import run
from fastcloze.engine.several_models import Models
from fastcloze.engine.tasks.score import Score
from fastcloze.models.precisions import PRECISIONS
from fastcloze.options import Writing
from fastcloze.runtime.backends import Setup
from fastcloze.tables.read.source import open_source
from fastcloze.tables.write.output import Output


def executor_of(engine):
    return engine._executor


def encoder_of(engine):
    return executor_of(engine).model.encoder


def bundle_of(engine):
    return executor_of(engine).model.bundle


def weights_of(engine, precision=None):
    executor = executor_of(engine)
    return executor.weights(Setup(executor.setup.device, PRECISIONS[precision or engine.precision]))


def write_rows(engine, data, out, task=None, **writing):
    """Run a task into any output, as the command line does, and return its report."""
    executor, source = executor_of(engine), open_source(data)
    output = Output(out, source, Writing(**writing))
    (report,) = run(Models([executor], executor.config), task or Score(), source, output)[
        1
    ].values()
    return report
