repos:
  - repo: local
    hooks:
      - id: check
        name: scripts/check
        entry: scripts/check
        language: script
        types: [python]
        pass_filenames: false
