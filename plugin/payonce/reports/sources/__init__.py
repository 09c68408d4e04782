"""Exposes ledger files or PostgreSQL as the same two SQL views.

`records` has a row for each written record, with the columns of `columns.py` and three more:
`position` distinguishes duplicates, `id_key` is equal for records with the same ID, and `part` is
the index of its partition of files (0 for a database).

`repeated` has the `part` and `id_key` of every duplicated or reconciled record.
"""
