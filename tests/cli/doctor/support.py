import os
import subprocess
import sys
from pathlib import Path

from payonce.budget.store import Reservation, SettlementUpdate
from payonce.cli.doctor.runner import run_checks
from payonce.ledger.records import AttemptRecord
from payonce.ledger.writer import format_timestamp
from payonce.runtime.provider import RuntimeProvider
from payonce.utils.concurrency import run_sync

SECRET = "s" * 32
OTHER_SECRET = "t" * 32


def set_settings(**settings):
    os.environ.update({f"PAYONCE_{name.upper()}": str(value) for name, value in settings.items()})


def write_policy(text):
    Path("policy.yaml").write_text(text)
    set_settings(policy_file="policy.yaml")


def list_findings(status, config=None):
    """Return the message and remediation of each finding that has `status`."""
    sections = run_checks(config, with_smoke_test=False)
    findings = [item for section in sections for item in section.findings]
    assert all(item.remediation for item in findings if item.status in ("warning", "problem"))
    return [f"{item.message} {item.remediation}" for item in findings if item.status == status]


def get_only_finding(status, config=None):
    (finding,) = list_findings(status, config)
    return finding


def run_doctor(*options):
    command = [sys.executable, "-m", "payonce", "doctor", *options]
    return subprocess.run(command, capture_output=True, text=True)


def build_attempt(model, seconds_since_epoch, **fields):
    fields = {"attempt_id": os.urandom(6).hex(), "settlement_state": "settled", **fields}
    time = format_timestamp(seconds_since_epoch)
    return AttemptRecord(request_id="r", time=time, model_id=model, **fields)


def record_spend(runtime):
    reservation = Reservation(
        os.urandom(6).hex(), format_timestamp(runtime.clock())[:10], ("tenant",), 1000
    )
    run_sync(runtime.store.budget.settle(SettlementUpdate(reservation, "settled", 1000)))


def run_service(*records):
    """Start a runtime, settle a small amount, write `records` and stop."""
    runtime_provider = RuntimeProvider()
    runtime = runtime_provider.start()
    record_spend(runtime)
    for record in records:
        runtime.ledger.write(record)
    runtime_provider.stop()


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
