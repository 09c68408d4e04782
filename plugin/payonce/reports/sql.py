"""A SQL session interface for both DuckDB and PostgreSQL."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal
from hashlib import sha256
from typing import Any, Protocol, TypeVar

Row = TypeVar("Row")
# Called while a session opens, with the bytes read and the total bytes.
OnProgress = Callable[[int, int], object]

_FETCH_SIZE = 2048


class SqlConnection(Protocol):
    def execute(self, query: Any, /) -> Any: ...


class SqlSession:
    """One connection and its temporary tables. The ledger does not change while it is open."""

    # Whether `get_cached_table` results persist across sessions.
    has_persistent_cache = False

    def __init__(self, connection: SqlConnection) -> None:
        self._connection = connection
        self._tables: set[str] = set()

    def execute(self, statement: str) -> None:
        self._connection.execute(statement)

    def fetch_column(self, query: str) -> list[Any]:
        """Return the first column of the result."""
        return [row[0] for row in self._connection.execute(query).fetchall()]

    def fetch_rows(self, row_type: type[Row], query: str) -> list[Row]:
        """Call `row_type` for each row, with the columns as keyword arguments."""
        return [row_type(**row) for row in self.iter_rows(query)]

    def iter_rows(self, query: str) -> Iterator[dict[str, Any]]:
        """Exhaust the iterator before the next query, which would discard the result."""
        cursor = self._connection.execute(query)
        names = [column[0] for column in cursor.description]
        while rows := cursor.fetchmany(_FETCH_SIZE):
            for row in rows:
                # Both databases return a large sum as a Decimal. No query result has a fraction.
                yield {
                    name: int(value) if type(value) is Decimal else value
                    for name, value in zip(names, row, strict=True)
                }

    def build_id_condition(self, column: str, id_: str) -> str:
        """Return a fast condition on `ledger` that holds at least where `column` equals `id_`."""
        return f"{column} = {quote_literal(id_)}"

    def get_temporary_table(self, query: str) -> str:
        """Materialize `query` once in this session, and return the table name."""
        name = build_table_name(query)
        if name not in self._tables:
            self.execute(f"CREATE TEMPORARY TABLE {name} AS {query}")
            self._analyze_table(name)
            self._tables.add(name)
        return name

    def get_cached_table(self, query: str) -> str:
        """Like `get_temporary_table`, but the result may persist until the ledger changes."""
        return self.get_temporary_table(query)

    def get_incremental_table(self, query: str, *dependencies: str) -> str:
        """Like `get_cached_table`, but recompute only the partitions that changed.

        `query` and `dependencies` each have a column `part`. A partition's result must depend only
        on its records and its rows in `dependencies`. Only a file session runs `dependencies`.
        """
        return self.get_temporary_table(query)

    def _analyze_table(self, table: str) -> None:
        """Collect planner statistics, if the database requires it."""


def build_mapping_table(sql: SqlSession, pairs: Sequence[tuple[str, str]]) -> str:
    """Return a table with the columns `original` and `target`. No value may contain `|` or `;`."""
    pair_list = quote_literal(";".join(map("|".join, pairs)))
    return sql.get_temporary_table(f"""
        SELECT split_part(pair, '|', 1) AS original,
            nullif(min(split_part(pair, '|', 2)), '') AS target
        FROM (SELECT unnest(string_to_array({pair_list}, ';')) AS pair) AS pairs
        GROUP BY 1
    """)


def build_table_name(query: str) -> str:
    return "result_" + sha256(query.encode()).hexdigest()[:24]


def quote_literal(text: str) -> str:
    """Quote `text` as a SQL string. Views and temporary tables cannot take parameters."""
    return "'" + text.replace("'", "''") + "'"


def quote_literals(texts: Iterable[str]) -> str:
    """Return a list for `IN (...)`. An empty list becomes NULL."""
    return ", ".join(map(quote_literal, texts)) or "NULL"
