"""A process's log stays private and bounded, and still shows why the process failed."""

import stat

from fma_ray.processes.log import ProcessLog

MIB = 2**20


def test_only_its_owner_may_read_a_logs_file(tmp_path):
    ProcessLog(tmp_path / "log").note("Somebody's prompt.")
    assert stat.S_IMODE((tmp_path / "log").stat().st_mode) == 0o600


def test_a_flooded_log_stays_bounded_and_keeps_its_end(tmp_path):
    log = ProcessLog(tmp_path / "engine.log")
    for _ in range(40):
        log.write(b"x" * MIB)
    log.write(b"\nthe last line\n")
    assert len(log.text()) <= MIB // 4
    assert log.tail(1) == "the last line"
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= 18 * MIB


def test_the_error_tail_includes_a_cause_that_a_later_traceback_pushed_out(tmp_path):
    log = ProcessLog(tmp_path / "absent" / "engine.log")  # Its file cannot even be written.
    log.write(b"(Worker) ValueError: too little memory\n" + b"  File x\n" * 99 + b"see above\n")
    assert log.error_tail().startswith("ValueError: too little memory\n...\n")
    assert log.error_tail().endswith("see above")
