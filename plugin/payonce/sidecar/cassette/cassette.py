"""One run's use of a cassette: lookups, new recordings, and what is reported at the end."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime
from pathlib import Path
from typing import NamedTuple

from payonce.sidecar.cassette.environment import (
    CLIENT_VARIABLES,
    build_model_variables,
    build_placeholder_keys,
)
from payonce.sidecar.cassette.file import CassetteFile, RecordedRequest, Recording
from payonce.sidecar.cassette.index import CassetteEntry, RecordingIndex
from payonce.sidecar.cassette.requests import (
    UNKNOWN_FORMAT,
    IncomingRequest,
    RequestNormalizer,
    find_dates,
    get_api_format,
    is_sampled,
)
from payonce.sidecar.cassette.responses import build_response_body
from payonce.sidecar.cassette.samples import SampleSequence
from payonce.sidecar.cassette.substitution import (
    Substitution,
    build_directory_substitutions,
    build_variable_substitutions,
    compile_masks,
)
from payonce.utils.concurrency import run_in_thread
from payonce.utils.formatting import format_count

_MAX_REPORTED_MESSAGES = 5


class CassetteOptions(NamedTuple):
    path: Path
    # No upstream may be called.
    is_replay: bool = False
    # The number of responses for each model call. With None, each sampled repetition has one.
    samples: int | None = None
    masks: Sequence[str] = ()
    prune: bool = False
    # The command is an eval framework, whose repetitions are samples at any temperature.
    is_eval: bool = False


class CassetteLookup(NamedTuple):
    request: RecordedRequest
    substitutions: list[Substitution]
    dates: tuple[date, ...]
    sequence: SampleSequence


def get_current_dates() -> set[date]:
    now = datetime.now(UTC)
    return {now.date(), now.astimezone().date()}


class Cassette:
    """The constructor reads the file, and raises ConfigError.

    The secrets in `environment` and in each of `other_variables` are never recorded.
    """

    def __init__(
        self,
        options: CassetteOptions,
        environment: Mapping[str, str],
        max_request_bytes: int,
        other_variables: Iterable[Mapping[str, str]] = (),
    ) -> None:
        self.options = options
        self.environment = environment
        self.max_request_bytes = max_request_bytes
        self.unrecorded_reasons: Counter[str] = Counter()
        self._replayed_count = self._recorded_count = 0
        self._misses: list[str] = []
        self._changed_results: dict[str, str] = {}
        self._write_error = ""
        # A command that runs past midnight may keep using the date on which it started.
        self._start_dates = get_current_dates()
        substitutions = [
            *build_variable_substitutions([environment, *other_variables]),
            *build_directory_substitutions(
                _get_working_directory(environment),
                environment.get("HOME") or os.path.expanduser("~"),
            ),
        ]
        masks = compile_masks(options.masks)
        self._normalizer = RequestNormalizer(substitutions, masks, max_request_bytes)
        self._file = CassetteFile(options.path)
        self._index = RecordingIndex(
            self._file, self._normalizer, is_writable=not options.is_replay
        )
        self._sequences: dict[str, SampleSequence] = {}
        # One thread keeps requests in order of arrival.
        self._executor = ThreadPoolExecutor(1, "payonce-cassette")

    @property
    def has_failed(self) -> bool:
        return bool(self._misses or self._write_error)

    def build_environment(self, environment: Mapping[str, str]) -> dict[str, str]:
        """Return the variables that the command needs and `environment` lacks."""
        variables = dict(CLIENT_VARIABLES)
        if self.options.is_replay:
            recordings = [entry.recording for entry in self._index.entries]
            variables |= build_model_variables(recordings)
            variables |= build_placeholder_keys(
                {each.key_type for each in recordings if each.request.provider == "anthropic"}
            )
        return {name: value for name, value in variables.items() if not environment.get(name)}

    async def look_up(self, incoming: IncomingRequest) -> CassetteLookup:
        return await run_in_thread(self._look_up, incoming, pool=self._executor)

    async def take_recording(self, lookup: CassetteLookup) -> Recording | None:
        """Return the response that is next for the request, or None if a new one is needed."""
        sequence, request = lookup.sequence, lookup.request
        is_model_call = get_api_format(request) is not UNKNOWN_FORMAT
        entry = await sequence.take_entry()
        if entry is None and self.options.is_replay:
            # The last state of a resource that a client polls remains its state.
            entry = next(reversed(sequence.errors if is_model_call else sequence.entries), None)
        if entry is None:
            return None
        recording, entry.is_used = entry.recording, True
        self._replayed_count += 1
        if request.client:
            compare, dates = self._index.compare_tool_results, self._get_current_dates()
            differences = await run_in_thread(
                compare, recording, request, dates, pool=self._executor
            )
            for call_id, difference in differences.items():
                self._changed_results.setdefault(call_id, difference.format_text())
        return recording

    def build_body(self, lookup: CassetteLookup, recording: Recording) -> bytes:
        """Return the body with which `recording` is replayed."""
        restorations = self._normalizer.list_restorations(recording.request, lookup.substitutions)
        return build_response_body(recording.response, restorations)

    async def add_recording(self, lookup: CassetteLookup, recording: Recording) -> None:
        sequence, entry = lookup.sequence, CassetteEntry(recording)
        if not _is_model_error(recording):
            sequence.end_sample(recording.sample, entry)
        elif sequence.errors:
            sequence.errors[-1].is_used = True
            return
        else:
            sequence.errors.append(entry)
        try:
            await run_in_thread(self._file.append_recording, recording)
            self._recorded_count += 1
        except OSError as error:
            self._write_error = f"could not write to {self._file.name}: {error.strerror}"

    async def record_miss(self, lookup: CassetteLookup) -> str:
        """Return a message that explains the miss."""
        request, recorded_count = lookup.request, len(lookup.sequence.entries)
        if recorded_count:
            cause = (
                f"It is repeated more often than its {format_count(recorded_count, 'recording')}. "
                "Record more, or use --samples 1 to give every repetition the first response."
            )
        elif nearest := await run_in_thread(
            self._index.find_nearest, request, self._get_current_dates(), pool=self._executor
        ):
            line_number, difference = nearest
            cause = (
                f"The nearest recording, line {line_number}, differs at {difference.format_text()}"
            )
        else:
            cause = "The cassette is empty; record it without --replay."
        return self.add_miss(f"{request.method} {request.path}", cause)

    def add_miss(self, target: str, cause: str) -> str:
        self._misses.append(f"{self._file.name} has no response for {target}. {cause}")
        return self._misses[-1]

    def finish_run(self, *, is_successful: bool) -> list[str]:
        """Prune if that was requested and is safe, and return the lines to report."""
        self._executor.shutdown()
        counts = f"replayed {self._replayed_count}, recorded {self._recorded_count}"
        if self._misses:
            counts += f", missed {len(self._misses)}"
        lines = [
            f"{self._file.name}: {counts}",
            *list(dict.fromkeys(self._misses))[:_MAX_REPORTED_MESSAGES],
        ]
        for reason, count in self.unrecorded_reasons.items():
            lines.append(f"did not record {format_count(count, 'response')} ({reason})")
        if changes := list(self._changed_results.values()):
            lines.append(f"{format_count(len(changes), 'tool result')} differed from the recording")
            lines += [f"tool result {change}" for change in changes[:_MAX_REPORTED_MESSAGES]]
        if self.options.prune:
            lines.append(self._prune_file(is_successful))
        return list(filter(None, [*lines, self._write_error]))

    def _look_up(self, incoming: IncomingRequest) -> CassetteLookup:
        request, substitutions = self._normalizer.build_request(incoming)
        key, dates = self._index.compute_key(request), self._get_current_dates()
        if key not in self._sequences:
            entries = self._index.find_entries(request, key, dates)
            errors = [each for each in entries if _is_model_error(each.recording)]
            entries = [each for each in entries if not _is_model_error(each.recording)]
            limit = None
            if get_api_format(request) is not UNKNOWN_FORMAT:
                limit = self.options.samples
                is_eval = self.options.is_eval and get_api_format(request).service == "chat"
                if not (limit or is_eval or is_sampled(request, incoming.headers)):
                    limit = len({each.recording.sample for each in entries}) or 1
            self._sequences[key] = SampleSequence(entries, errors, limit)
        return CassetteLookup(
            request, substitutions, find_dates(request, dates), self._sequences[key]
        )

    def _get_current_dates(self) -> set[date]:
        return self._start_dates | get_current_dates()

    def _prune_file(self, is_successful: bool) -> str:
        """A run that ended early has not used the lines that a complete run would."""
        if not is_successful or self.has_failed or self.unrecorded_reasons:
            return "did not prune, because the command failed or a response was not recorded"
        if not (self._replayed_count or self._recorded_count):
            return "did not prune, because no request arrived"
        unused_lines = [entry.line for entry in self._index.entries if not entry.is_used]
        try:
            if unused_lines:
                self._file.remove_lines(unused_lines)
        except OSError as error:
            self._write_error = f"could not prune {self._file.name}: {error.strerror}"
            return ""
        return f"pruned {format_count(len(unused_lines), 'unused line')}"


def _is_model_error(recording: Recording) -> bool:
    is_error = recording.response.status >= 400
    return is_error and get_api_format(recording.request) is not UNKNOWN_FORMAT


def _get_working_directory(environment: Mapping[str, str]) -> str:
    """Prefer the shell's path, which keeps symbolic links."""
    shell_path = environment.get("PWD", "")
    return shell_path if shell_path and os.path.realpath(shell_path) == os.getcwd() else os.getcwd()
