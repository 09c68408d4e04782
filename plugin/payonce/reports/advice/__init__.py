"""Estimates what each cache configuration change would have saved, by replaying the ledger.

`traffic.py` reads the requests, `scopes.py` groups them by cache rule, `search.py` evaluates
changes with `replay.py`, and `advisor.py` ranks the results.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from payonce.config.policy_file import load_policy
from payonce.config.settings import Settings
from payonce.ledger.periods import PeriodReader
from payonce.ledger.reader import LedgerSource
from payonce.ledger.sources import get_ledger_database, get_ledger_sources
from payonce.reports.advice.advisor import AdviceReport, CacheAdvisor
from payonce.reports.advice.traffic import collect_traffic
from payonce.reports.names import NameDirectory, read_name_directory
from payonce.reports.pages.shared_text import describe_skipped_lines

__all__ = ["AdviceReport", "compute_advice"]


def compute_advice(
    settings: Settings,
    since: str | None = None,
    until: str | None = None,
    *,
    sources: Sequence[LedgerSource] = (),
    names: NameDirectory | None = None,
) -> AdviceReport:
    """Compute advice for `since <= time < until`. Blocks; raises LedgerError or ConfigError.

    `sources` and `names` default to those of `settings`.
    """
    policy = load_policy(settings.policy_file)
    if not sources and (get_ledger_database(settings) or settings.dir.is_dir()):
        sources = get_ledger_sources(settings)
    reader = PeriodReader(sources, since, until)
    traffic = collect_traffic(reader.iter_records())
    names = names or read_name_directory(settings)
    advice = CacheAdvisor(traffic, settings, policy, names).build_advice()
    return replace(advice, notes=[*describe_skipped_lines(reader.stats), *advice.notes])
