from ..run.text import plural
from .arguments import Config, Overrides


def index(config: Config, overrides: Overrides = None) -> None:
    """Build the data's indexes ahead of the job. Needs no GPU."""
    from ..run.data import check_data
    from ..run.directory import RunDirectory
    from ..run.journal.reading import read_state
    from ..run.schedule import TrainingSchedule
    from ..run.schedule.data import data_ahead
    from ..run.settings import load_settings
    from .quiet import without_megatrons_warnings

    settings = load_settings(config, overrides or ())
    state = read_state(RunDirectory.of(settings).journal)
    schedule, record = TrainingSchedule.of(settings, state), data_ahead(settings, state)
    check_data(settings, record)

    with without_megatrons_warnings():
        from ..train.data.stream import Stream

    stream = Stream(schedule, lambda line: print(line, flush=True), record.with_checksums(settings))
    for name, epochs in stream.epochs().items():
        print(f"{name}: {epochs:,.2f} epochs")
    print(f"The indexes are ready for {plural(schedule.position(schedule.last_step), 'sample')}.")
