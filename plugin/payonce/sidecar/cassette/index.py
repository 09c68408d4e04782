"""The recordings that a cassette had when a run started, indexed for matching."""

from collections import defaultdict
from collections.abc import Set
from dataclasses import dataclass
from datetime import date

from payonce.sidecar.cassette.file import CassetteFile, RecordedRequest, Recording
from payonce.sidecar.cassette.nearest import JsonDifference, NearestIndex, find_differences
from payonce.sidecar.cassette.requests import RequestNormalizer, find_dates
from payonce.utils.errors import ConfigError


@dataclass(slots=True, eq=False)
class CassetteEntry:
    recording: Recording
    # Empty for a recording that this run made.
    line: bytes = b""
    line_number: int = 0
    is_used: bool = False


class RecordingIndex:
    """Its methods use the CPU, and must all run on one thread other than the event loop's."""

    def __init__(self, file: CassetteFile, normalizer: RequestNormalizer, *, is_writable: bool):
        self.entries: list[CassetteEntry] = []
        self._normalizer = normalizer
        self._entries_by_key: dict[str, list[CassetteEntry]] = defaultdict(list)
        lines, line_number = file.read_lines(is_writable=is_writable), 0
        try:
            for line_number, line in enumerate(lines, 1):
                if line:
                    self.entries.append(CassetteEntry(file.decode_line(line), line, line_number))
            normalizer.exclude_directories([entry.recording.request for entry in self.entries])
            for entry in self.entries:
                line_number = entry.line_number
                self._entries_by_key[self.compute_key(entry.recording.request)].append(entry)
        except (ValueError, RecursionError) as error:
            raise ConfigError(
                f"{file.name}, line {line_number}, is not a valid recording: {error}. "
                "Repair or delete that line."
            ) from None
        self._recorded_dates = {each.recording.dates for each in self.entries} - {()}
        # Both are built when first needed, for a set of dates that are excluded from matching.
        self._dated_indexes: dict[frozenset[date], dict[str, list[CassetteEntry]]] = {}
        self._nearest_indexes: dict[frozenset[date], NearestIndex] = {}

    def compute_key(self, request: RecordedRequest, dates: Set[date] = frozenset()) -> str:
        return self._normalizer.build_comparable(request, dates).compute_key()

    def find_entries(
        self, request: RecordedRequest, key: str, current_dates: Set[date]
    ) -> list[CassetteEntry]:
        """Return the recordings of `request`, in the order of their samples."""
        entries = set(self._entries_by_key.get(key, ()))
        # If a date was not current when it was recorded, it is data, and matches only itself.
        if all(each.recording.dates for each in entries) and (
            request_dates := find_dates(request, current_dates)
        ):
            exact_samples = {each.recording.sample for each in entries}
            for recorded_dates in self._recorded_dates:
                dates = frozenset({*recorded_dates, *current_dates})
                entries.update(
                    each
                    for each in self._get_dated_index(dates).get(
                        self.compute_key(request, dates), ()
                    )
                    # With equal dates, the requests differ in spelling, as 03/04 and 04/03 do.
                    if each.recording.dates != request_dates
                    and each.recording.sample not in exact_samples
                )
        return sorted(entries, key=lambda each: (each.recording.sample, each.line_number))

    def find_nearest(
        self, request: RecordedRequest, current_dates: Set[date]
    ) -> tuple[int, JsonDifference] | None:
        dates = frozenset(current_dates).union(*self._recorded_dates)
        build_comparable = self._normalizer.build_comparable
        if dates not in self._nearest_indexes:
            self._nearest_indexes[dates] = NearestIndex(
                (first.line_number, build_comparable(first.recording.request, dates).request)
                for first, *_ in self._entries_by_key.values()
            )
        return self._nearest_indexes[dates].find_nearest(build_comparable(request, dates).request)

    def compare_tool_results(
        self, recording: Recording, request: RecordedRequest, current_dates: Set[date]
    ) -> dict[str, JsonDifference]:
        """Return the first difference of each tool result that differs, by call id."""
        recorded, actual = (
            self._normalizer.build_comparable(each, {*recording.dates, *current_dates}).tool_results
            for each in (recording.request, request)
        )
        return {
            call_id: difference
            for call_id, result in actual.items()
            if (difference := next(find_differences(recorded.get(call_id), result, call_id), None))
        }

    def _get_dated_index(self, dates: frozenset[date]) -> dict[str, list[CassetteEntry]]:
        if dates not in self._dated_indexes:
            index = self._dated_indexes[dates] = defaultdict(list)
            for entry in self.entries:
                if entry.recording.dates and dates.issuperset(entry.recording.dates):
                    index[self.compute_key(entry.recording.request, dates)].append(entry)
        return self._dated_indexes[dates]
